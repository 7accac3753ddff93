"""Runs stock code beside ours on random numbers, on the CPU. The model's own tensors are never read."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.tracing.graph import Untraceable, leaves
from torch_blockops.tracing.tracer import stock_class

_MOST_RANDOM_VALUES = 1 << 16
_TOLERANCE = 1e-4


@contextlib.contextmanager
def trial() -> Iterator[Callable[..., Tensor]]:
    """Yield a maker of random tensors. The caller's modes and random state neither matter nor change."""
    with (
        _compat.disable_dispatch_modes(),
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        warnings.simplefilter("ignore")
        generator = torch.Generator().manual_seed(0)
        try:
            yield lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32)
        # The code is anyone's, and may raise anything.
        except Exception as error:
            raise Untraceable(f"a trial of its code raised {type(error).__name__}: {error}") from None


def miniature(module: Module, random: Callable[..., Tensor], copies: dict[Module, Module] | None = None) -> Any:
    """A copy in eval mode, of the stock classes and with random tensors. A large one has a single value in memory."""
    copy = _compat.bare_copy(module)
    copy.__class__, copy.training = stock_class(module), False
    *tables, children = _compat.members(module)
    for own, given in zip(_compat.members(copy), tables, strict=False):
        for name, tensor in given.items():
            is_large = tensor is not None and math.prod(tensor.shape) > _MOST_RANDOM_VALUES
            own[name] = None if tensor is None else random(*() if is_large else tensor.shape).expand(tensor.shape)
    for name, child in children.items():
        _compat.members(copy)[2][name] = None if child is None else miniature(child, random, copies)
    if copies is not None:
        copies[module] = copy
    return copy


def require_same(ours: Any, stock: Any) -> None:
    for actual, expected in zip(leaves(ours), leaves(stock), strict=True):
        if not isinstance(expected, Tensor):
            continue
        if actual.shape != expected.shape or not (actual - expected).norm() <= _TOLERANCE * expected.norm():
            raise Untraceable("it looks like one of our ops, but a trial gave other numbers")
