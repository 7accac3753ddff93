"""The norms of q and k in a patched attention. Their calls only keep the input, and the rotation does the work."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from torch_blockops.functional.rope import qk_norm_rope
from torch_blockops.models.originals import is_watched
from torch_blockops.models.recognition.norms import known_norm

# The patched class has `defer` under this name.
METHOD = "_blockops_defer"


class Deferred:
    def __init__(self, owner: Any, x: Any, is_transposed: bool = False) -> None:
        self.owner, self.x, self._is_transposed = owner, x, is_transposed

    def transpose(self, *_: int) -> "Deferred":
        """The trace has shown that it swaps tokens and heads, once."""
        return Deferred(self.owner, self.x, True)

    def arranged(self, x: Any) -> Any:
        return x.transpose(1, 2) if self._is_transposed else x


def defer(owner: Any, x: Any) -> Deferred:
    return Deferred(owner, x)


def deferring(code: types.CodeType, names: Sequence[str]) -> types.CodeType:
    """The same code, which calls `defer` in place of these children."""
    return code.replace(co_names=tuple(METHOD if each in names else each for each in code.co_names))


def _weight_and_scalars(child: Any) -> tuple[Tensor, tuple[float, float]] | None:
    norm = known_norm(child) if isinstance(child, Module) and not is_watched(child) else None
    if norm is None:
        return None
    weight, eps = norm.parts(child)
    return None if weight is None else (weight, (eps, norm.weight_offset))


def operands(owner: Any, names: Sequence[str]) -> tuple[Tensor, Tensor, float, float] | None:
    """The weights, eps and offset of these two children. None if they must be called, whatever their inputs."""
    of_q = _weight_and_scalars(getattr(owner, names[0], None)) if names else None
    of_k = None if of_q is None else _weight_and_scalars(getattr(owner, names[1], None))
    return None if of_q is None or of_k is None or of_q[1] != of_k[1] else (of_q[0], of_k[0], *of_q[1])


def _fits(weight: Tensor, x: Any) -> bool:
    are_heads = isinstance(x, Tensor) and not x.is_nested and x.ndim == 4 and x.stride(-1) == 1
    return are_heads and weight.dtype is x.dtype and weight.shape[0] == x.shape[-1]


def fused_op(names: Sequence[str], q: Deferred, k: Deferred) -> Callable[..., Any] | None:
    """What stands for these norms and `apply_rope_table`. None if the modules must be called."""
    found = operands(q.owner, names)
    if found is None or not _fits(found[0], q.x) or not _fits(found[1], k.x):
        return None
    return functools.partial(_normalize_and_rotate, *found)


def _normalize_and_rotate(
    q_weight: Tensor, k_weight: Tensor, eps: float, offset: float, *tensors: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    q, k, cos, sin = tensors
    return qk_norm_rope(q, k, q_weight, k_weight, cos, sin, None, eps, interleaved=interleaved, weight_offset=offset)
