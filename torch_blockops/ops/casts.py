"""What an op may do to its arguments under autocast. Each rule takes them and autocast's dtype, and returns them.

Autocast mixes dtypes in ways that its user never wrote, so a pair that an op would refuse is widened. Only products
take autocast's dtype: the other ops compute in fp32 whatever comes, and a cast would only add a pass over memory.
"""

from collections.abc import Callable
from typing import Any

import torch

Args = tuple[Any, ...]
Casts = Callable[[Args, torch.dtype], Args]

_MIXABLE = torch.bfloat16, torch.float16, torch.float32


def is_mixable(argument: Any) -> bool:
    return getattr(argument, "dtype", None) in _MIXABLE


def cast(argument: Any, dtype: torch.dtype) -> Any:
    """As in PyTorch's own autocast, fp64 and whatever is no float tensor stay as they are."""
    if isinstance(argument, list | tuple):
        return [cast(element, dtype) for element in argument]
    return argument.to(dtype) if is_mixable(argument) else argument


def _is_mixed_pair(args: Args) -> bool:
    return is_mixable(args[0]) and is_mixable(args[1]) and args[0].dtype is not args[1].dtype


def widen_pair(args: Args, dtype: torch.dtype) -> Args:
    return (args[0].float(), args[1].float(), *args[2:]) if _is_mixed_pair(args) else args


def widen_residual(args: Args, dtype: torch.dtype) -> Args:
    """The residual comes second, and in fp32 it goes with any x."""
    return (args[0], args[1].float(), *args[2:]) if _is_mixed_pair(args) else args


def as_product(*places: int) -> Casts:
    """The arguments at these places take autocast's dtype, as those of `F.linear` do."""
    return lambda args, dtype: tuple(cast(each, dtype) if at in places else each for at, each in enumerate(args))
