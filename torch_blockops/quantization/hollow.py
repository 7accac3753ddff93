"""Runs code on a model of any size with next to no memory or arithmetic. The values that come out mean nothing.

Meta tensors would not do: models branch on values, and route tokens by them.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.quantization._compat import use_plain_implementations

_LARGE = 1 << 16


def hollow(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A constant tensor on the CPU. A large one has a single element in memory."""
    constant = torch.full((), 0.01 if dtype.is_floating_point else 0, dtype=dtype, device="cpu").expand(tuple(shape))
    return constant if math.prod(shape) > _LARGE else constant.clone(memory_format=torch.contiguous_format)


def is_hollow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > _LARGE and value.untyped_storage().nbytes() == value.itemsize


class HollowMode(_compat.TorchDispatchMode):
    """An op on a large hollow tensor computes only shapes, and large tensors of floats are not written to."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if _compat.schema_of(func).is_mutable and isinstance(first, Tensor) and torch.Tag.inplace_view not in func.tags:
            if first.is_floating_point() and first.numel() > _LARGE:
                return first
        elif not func.is_view and any(map(is_hollow, _compat.tree_leaves((args, kwargs)))):
            args, kwargs = _compat.tree_map_only(Tensor, partial(torch.empty_like, device="meta"), (args, kwargs))
            shapes = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            return _compat.tree_map_only(Tensor, lambda each: hollow(each.shape, each.dtype), shapes)
        return func(*args, **kwargs)


def _hollow_like(tensor: Tensor) -> Tensor:
    return hollow(tensor.shape, torch.float32 if tensor.is_floating_point() else tensor.dtype)


def hollow_parameter(tensor: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(_hollow_like(tensor), requires_grad=False)


def hollow_copy(module: Any, stand_in: Callable[[Any], Any], copies: dict[int, Any] | None = None) -> Any:
    """A copy in fp32 with no hooks. Where `stand_in` returns a module, that takes the place of its argument."""
    if (result := stand_in(module)) is not None:
        return result
    copies = {} if copies is None else copies
    result = _compat.bare_copy(module)
    makers = hollow_parameter, _hollow_like, lambda child: hollow_copy(child, stand_in, copies)
    for own, theirs, make in zip(_compat.members(result), _compat.members(module), makers, strict=True):
        own.update({name: None if each is None else make(each) for name, each in theirs.items()})
    for name, value in vars(module).items():
        # What a model keeps between calls must not reach the original.
        if isinstance(value, Tensor):
            vars(result)[name] = _hollow_like(value)
        elif type(value) in (list, dict, set) and vars(result).get(name) is value:
            vars(result)[name] = copy.copy(value)
    if hasattr(vars(module).get("config"), "model_type"):
        result.config = copy.deepcopy(module.config, copies)
        use_plain_implementations(result.config)
    return result


@contextmanager
def undisturbed() -> Iterator[None]:
    """A trial leaves the random state alone, prints nothing, and is the same in whatever modes it is started."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            torch.compiler.set_stance("force_eager"),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
