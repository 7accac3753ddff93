"""Which of a model's layers and experts a checkpoint holds quantized, found from the files' headers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_blockops.checkpoints._compat import as_loaded, disregarded_patterns
from torch_blockops.checkpoints.expert_names import expert_names
from torch_blockops.checkpoints.file_names import stored_names
from torch_blockops.checkpoints.layouts import FileLayout
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.stored_experts import StoredExperts, find_experts
from torch_blockops.checkpoints.stored_layers import layout_of, quantized_owners
from torch_blockops.quantization.experts import has_known_form, is_stacked_experts


@dataclass(frozen=True)
class Inventory:
    # Each quantized layer's name in the model, with its name in the files and its layout.
    layers: dict[str, tuple[str, FileLayout]]
    experts: list[StoredExperts]

    def keys(self) -> set[str]:
        own = {f"{stored}.{suffix}" for stored, layout in self.layers.values() for suffix in layout.suffixes.values()}
        return own.union(*(experts.keys() for experts in self.experts))


def take_inventory(skeleton: Any, shards: Shards, layouts: Sequence[FileLayout]) -> Inventory:
    if not layouts:
        return Inventory({}, [])
    owners = quantized_owners(shards, layouts)
    plain = {name: each for name, each in skeleton.named_modules() if is_stacked_experts(each) and has_known_form(each)}
    found = [
        find_experts(shards, layouts, owners, name, plain[name], each)
        for name, each in expert_names(skeleton, plain).items()
    ]
    inventory = Inventory({}, [experts for experts in found if experts])
    for name, stored in stored_names(skeleton, shards.shapes).items():
        if stored in owners and type(skeleton.get_submodule(name)) is torch.nn.Linear:
            inventory.layers[name] = stored, layout_of(shards, layouts, stored, owners[stored])
    taken, unused = inventory.keys(), disregarded_patterns(skeleton)
    # `transformers` would cast the codes and take them for weights.
    stacked = {key for key, shape in shards.shapes.items() if len(shape) > 2 and shards.holds_codes(key)}
    others = {
        stored: f"{stored}.weight"
        for stored, held in owners.items()
        if taken.isdisjoint(f"{stored}.{each}" for each in held)
    }
    for stored, key in (others | {key: key for key in sorted(stacked - taken) if "experts" in key}).items():
        if not any(re.search(pattern, key) for pattern in unused):
            raise ValueError(
                f"{shards.folder} has {stored} quantized, but {type(skeleton).__name__} has no torch.nn.Linear of that "
                f"name, and no experts of a known form; {_cause(skeleton, key)}"
            )
    if not taken:
        raise ValueError(
            f"{next(iter(shards.keys))} holds no quantized layer, though the configuration says "
            f"{layouts[0].format.name}; it may be left from an earlier save"
        )
    return inventory


def _cause(skeleton: Any, key: str) -> str:
    name = as_loaded(skeleton, [key])[key].rpartition(".")[0]
    if (module := dict(skeleton.named_modules()).get(name)) is None:
        return "config.json may not be that of these files, or their names may need a key_mapping"
    if isinstance(module, torch.nn.Embedding):
        return "quantized embeddings cannot be read"
    return f"its class is {type(module).__name__}, which cannot stay quantized"
