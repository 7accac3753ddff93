"""Everything about a model that a captured step depends on, other than the values in its tensors.

A graph reads weights by address, so it sees a change in place by itself. It would miss a tensor that has moved, a
module that was swapped, or a Python number such as an adapter's scale.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

# Most are tables of hooks, which `model_checks` has found empty.
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_PLAIN = frozenset((bool, int, float, str, type(None), torch.dtype))


def _frozen(value: Any) -> Hashable:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if isinstance(value, dict):
        return tuple([(name, _frozen(each)) for name, each in value.items()])
    if isinstance(value, list | tuple | set):
        return tuple([_frozen(each) for each in value])
    return id(value)


def of(config: Any, modules: Iterable[torch.nn.Module]) -> Hashable:
    """It holds no reference to the model."""
    parts: list[Hashable] = [_frozen(vars(config)), _frozen(vars(config.get_text_config()))]
    for module in modules:
        state = {name: each for name, each in vars(module).items() if name not in _BOOKKEEPING}
        # PEFT assigns this anew in each call, and a step does not read it.
        state.pop("generation_config", None)
        parts.append((type(module), _frozen(state)))
    return tuple(parts)
