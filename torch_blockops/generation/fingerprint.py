"""Everything about a model that a captured step depends on, other than the values in its tensors.

A graph reads weights by address, so it sees a change in place by itself. It would miss a tensor that has moved, a
module that was swapped, or a Python number such as an adapter's scale.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat

# Most are tables of hooks, which `model_checks` has found empty.
_UNREAD = set(vars(Module())) - {"training", *_compat.MEMBER_TABLES}
_PLAIN = {bool, int, float, str, type(None), torch.dtype}
_CONTAINERS = dict, list, tuple, set


def _add(parts: list[Any], items: Iterable[tuple[Any, Any]]) -> None:
    """One flat list, because the GPU waits while this walks hundreds of modules."""
    for name, value in items:
        if type(value) in _PLAIN:
            parts += name, value
        elif isinstance(value, _CONTAINERS):
            if value:
                parts += name, len(value)
                _add(parts, value.items() if isinstance(value, dict) else enumerate(value))
        elif isinstance(value, Tensor):
            parts += name, value.data_ptr(), value.dtype, value.shape, value.stride()
        else:
            parts += name, id(value)


def of(config: Any, entered: Iterable[Module], read_names: Collection[str], called: Iterable[Module]) -> Hashable:
    """Of the modules that the trace entered, only what it read counts. It holds no reference to the model."""
    parts: list[Any] = []
    _add(parts, enumerate((vars(config), vars(config.get_text_config()))))
    names = {*read_names, *_compat.MEMBER_TABLES}
    for module in entered:
        parts.append(type(module))
        _add(parts, [item for item in vars(module).items() if item[0] in names])
    for module in called:
        parts.append(type(module))
        _add(parts, [item for item in vars(module).items() if item[0] not in _UNREAD])
    return tuple(parts)
