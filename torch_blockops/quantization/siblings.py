"""Layers that servers join into one matrix, which then has one global scale and one grid of blocks."""

from collections import defaultdict
from collections.abc import Collection, Iterable

# Each is in the order of the joined matrix's rows.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def joined_groups(names: Collection[str], sharing_inputs: Iterable[Collection[str]] = ()) -> list[list[str]]:
    """Group the layers that servers are known to join, and then other siblings that could be: those of one input."""
    # An adapter's wrapper takes its layer's name.
    own = {name.removesuffix(".base_layer"): name for name in names}
    groups = []
    for parent in dict.fromkeys(_parent(name) for name in own):
        for siblings in _JOINED:
            if len(group := [own[parent + last] for last in siblings if parent + last in own]) > 1:
                groups.append(group)
    free = set(names).difference(*groups)
    for sharing in sharing_inputs:
        by_parent = defaultdict(list)
        for name in sorted(free.intersection(sharing)):
            by_parent[_parent(name.removesuffix(".base_layer"))].append(name)
        found = [group for group in by_parent.values() if len(group) > 1]
        groups += found
        free.difference_update(*found)
    return groups


def _parent(name: str) -> str:
    """With its dot."""
    return name[: name.rfind(".") + 1]
