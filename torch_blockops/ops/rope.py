import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import casts, checks
from torch_blockops.ops.registry import Backward, Call, Derivative, Gradients, Outputs, define
from torch_blockops.ops.rope_splits import HeadsOrTokens
from torch_blockops.reference import rope as reference

_OPS = torch.ops.blockops


class _Rope(Call):
    """What the two sources of angles share."""

    in_place: ClassVar[bool] = False
    turns_back: ClassVar[bool] = False

    def __init__(self, op: str, q: Tensor, k: Tensor, positions: Tensor | None, interleaved: bool) -> None:
        self.op, self.q, self.k, self.positions, self.interleaved = op, q, k, positions, interleaved
        self.device, self.dtype = q.device, q.dtype
        checks.floating(op, "q", q)
        checks.dtype(op, "k", k.dtype, (self.dtype,))
        shape, k_shape = q.shape, k.shape
        if len(shape) not in (3, 4):
            raise checks.bad_shape(op, "q", q, "[B, H, S, D] or [T, H, D]")
        if len(k_shape) != len(shape) or k_shape[0] != shape[0] or k_shape[2:] != shape[2:]:
            raise checks.bad_shape(op, "k", k, f"{list(shape)}, that of q, but for the number of heads")
        checks.same_device(op, "k", k, "q", q)
        self.packed, self.head_dim = len(shape) == 3, shape[-1]
        self.batch, self.length = (1, shape[0]) if self.packed else (shape[0], shape[2])
        if positions is not None:
            checks.dtype(op, "positions", positions.dtype, (torch.int32, torch.int64))
            self._check_token_shape("positions", positions, (), allow_flat=True)
        if self.in_place:
            checks.writable(op, "q", q)
            checks.writable(op, "k", k)
            if q is k and q.numel():
                raise self._overlap_error()

    def _check_token_shape(self, name: str, tensor: Tensor, last: tuple[int, ...], allow_flat: bool = False) -> None:
        allowed = [(self.length, *last)]
        if not self.packed:
            allowed += [(self.batch, self.length, *last), (1, self.length, *last)]
            allowed += [(self.batch * self.length,)] if allow_flat else []
        if not checks.has_one_of(tensor, allowed):
            needed = f"{checks.listed(allowed)}, for q of shape {list(self.q.shape)}"
            raise checks.bad_shape(self.op, name, tensor, needed)
        checks.same_device(self.op, name, tensor, "q", self.q)

    def allocate(self) -> Outputs:
        return None if self.in_place else (torch.empty_like(self.q), torch.empty_like(self.k))

    def reference(self) -> Outputs:
        self._refuse_overlap()
        q, k = self.rotated(self.q, self.k)
        if not self.in_place:
            return q, k
        self.q.copy_(q)
        self.k.copy_(k)
        return None

    def rotated(self, *heads: Tensor) -> tuple[Tensor, ...]:
        cos, sin, lost = self._reference_angles()
        sin = -sin if self.turns_back else sin
        return tuple(reference.rotate(each, cos, sin, self.interleaved, lost) for each in heads)

    def launch(self, outputs: Any) -> Any:
        self._refuse_overlap()
        return gpu.kernels.rope.launch(
            (self.q, self.k), outputs, self.positions, self.interleaved, self.turns_back, self._kernel_angles()
        )

    def _refuse_overlap(self) -> None:
        """Only real tensors have an address to compare."""
        if self.in_place and self.q.numel() and self.k.numel() and self.q.data_ptr() == self.k.data_ptr():
            raise self._overlap_error()

    def _overlap_error(self) -> ValueError:
        return checks.bad_value(self.op, "k", "in the memory of q", "apart from it (to rotate q alone, pass q[:, :0])")

    def _reference_angles(self) -> tuple[Tensor, Tensor, Tensor | None]:
        raise NotImplementedError

    def _kernel_angles(self) -> Any:
        raise NotImplementedError

    def _inputs_to_save(self, *angle_sources: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        learned = any(source is not None and source.requires_grad for source in angle_sources)
        return (self.q, self.k) if learned else (None, None)


class _ComputedRope(_Rope):
    positions: Tensor

    def __init__(
        self,
        op: str,
        q: Tensor,
        k: Tensor,
        positions: Tensor,
        base: float = 10000.0,
        inv_freq: Tensor | None = None,
        *,
        interleaved: bool = True,
        rotary_dim: int | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__(op, q, k, positions, interleaved)
        self.base, self.inv_freq, self.rotary_dim, self.scale = base, inv_freq, rotary_dim, scale
        if not 0 < base < math.inf:
            raise checks.bad_value(op, "base", base, "finite and above 0")
        if rotary_dim is not None and (rotary_dim % 2 or not 0 < rotary_dim <= self.head_dim):
            raise checks.bad_value(op, "rotary_dim", rotary_dim, f"even, from 2 to the head size {self.head_dim}")
        if inv_freq is None:
            if rotary_dim is None and self.head_dim % 2:
                raise checks.bad_shape(op, "q", q, "[..., D] with an even D, unless rotary_dim is given")
            self.pair_count = (rotary_dim or self.head_dim) // 2
            return
        checks.floating(op, "inv_freq", inv_freq)
        if inv_freq.ndim != 1 or not 0 < 2 * inv_freq.shape[0] <= self.head_dim:
            raise checks.bad_shape(op, "inv_freq", inv_freq, f"[R/2], with R from 2 to the head size {self.head_dim}")
        self.pair_count = inv_freq.shape[0]
        if rotary_dim is not None and rotary_dim != 2 * self.pair_count:
            raise checks.bad_shape(op, "inv_freq", inv_freq, f"[{rotary_dim // 2}], half of rotary_dim")
        checks.same_device(op, "inv_freq", inv_freq, "q", q)

    def _reference_angles(self) -> tuple[Tensor, Tensor, Tensor | None]:
        inv_freq = self.inv_freq
        if inv_freq is None:
            inv_freq = reference.frequencies(self.base, self.pair_count, self.device)
        return *reference.cos_sin(reference.positions_by_token(self.positions, self.q), inv_freq, self.scale), None

    def _kernel_angles(self) -> Any:
        return "computed", self.pair_count, (self.inv_freq,), (self.base, self.scale)

    def backward(self, outputs: Any) -> Backward:
        formula = functools.partial(_computed_gradients, self.base, self.interleaved, self.rotary_dim, self.scale)
        return Backward(formula, (*self._inputs_to_save(self.inv_freq), self.positions, self.inv_freq))


class TableRope(_Rope):
    def __init__(
        self,
        op: str,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None = None,
        *,
        interleaved: bool,
    ) -> None:
        super().__init__(op, q, k, positions, interleaved)
        self.cos, self.sin = cos, sin
        checks.floating(op, "cos", cos)
        checks.dtype(op, "sin", sin.dtype, (cos.dtype,))
        if cos.ndim == 0 or not 0 < 2 * cos.shape[-1] <= self.head_dim:
            needed = f"[..., R/2], with R from 2 to the head size {self.head_dim}"
            raise checks.bad_shape(op, "cos", cos, f"{needed} (of a Hugging Face table, pass the first half)")
        if positions is None:
            self._check_token_shape("cos", cos, (cos.shape[-1],))
        elif cos.ndim != 2:
            raise checks.bad_shape(op, "cos", cos, "[P, R/2] when positions are given")
        checks.same_device(op, "cos", cos, "q", q)
        checks.same_shape_and_device(op, "sin", sin, "cos", cos)

    def _reference_angles(self) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.positions is None:
            return self.cos, self.sin, None
        positions = reference.positions_by_token(self.positions, self.q)
        lost = reference.outside_table(positions, self.cos)
        if positions.is_cpu and lost.any():
            raise IndexError(
                f"blockops.{self.op}: positions holds {positions[lost][0].item()}, "
                f"but must lie within the {self.cos.shape[0]} rows of cos and sin"
            )
        return reference.look_up(self.cos, positions), reference.look_up(self.sin, positions), lost

    def _kernel_angles(self) -> Any:
        return "table", self.cos.shape[-1], (self.cos, self.sin), ()

    def backward(self, outputs: Any) -> Backward:
        saved = (*self._inputs_to_save(self.cos, self.sin), self.cos, self.sin, self.positions)
        return Backward(functools.partial(table_gradients, self.interleaved), saved)


class _ComputedRopeInPlace(_ComputedRope):
    in_place = True


class _ComputedRopeBackward(_ComputedRope):
    turns_back = True


class _TableRopeInPlace(TableRope):
    in_place = True


class _TableRopeBackward(TableRope):
    turns_back = True


def _both(grad_q: Any, grad_k: Any, q: Any, k: Any) -> tuple[list[Tensor], list[Tensor]]:
    """Stand in for an unused output's gradient, and for its input, with tensors of no heads."""
    if grad_q is None:
        grad_q = q = grad_k[:, :0]
    if grad_k is None:
        grad_k = k = grad_q[:, :0]
    return [grad_q, grad_k], [q, k]


def where_used(grads: Sequence[Tensor | None], *grad_outputs: Tensor | None) -> list[Tensor | None]:
    return [None if used is None else grad for grad, used in zip(grads, grad_outputs, strict=True)]


def _computed_gradients(
    base: float,
    interleaved: bool,
    rotary_dim: int | None,
    scale: float,
    needs_grad: Sequence[bool],
    q: Tensor | None,
    k: Tensor | None,
    positions: Tensor,
    inv_freq: Tensor | None,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
) -> Gradients:
    grads, inputs = _both(grad_q, grad_k, q, k)
    # The forward op can be differentiated again, at the cost of a launch to negate its angles.
    turn, signed = (_OPS.apply_rope, -positions) if torch.is_grad_enabled() else (_OPS._apply_rope_backward, positions)
    turned_back = turn(*grads, signed, base, inv_freq, interleaved=interleaved, rotary_dim=rotary_dim, scale=scale)
    grad_inv_freq = None
    if inv_freq is not None and needs_grad[4]:
        by_token = reference.cos_sin_backward(grads, inputs, inv_freq.shape[0], interleaved)
        positions = reference.positions_by_token(positions, grads[0])
        grad_inv_freq = reference.inv_freq_backward(*by_token, positions, inv_freq, scale)
    return *where_used(turned_back, grad_q, grad_k), None, None, grad_inv_freq


def table_gradients(
    interleaved: bool,
    needs_grad: Sequence[bool],
    q: Tensor | None,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    grad_q: Tensor | None,
    grad_k: Tensor | None,
) -> Gradients:
    grads, inputs = _both(grad_q, grad_k, q, k)
    turn, signed = (_OPS.apply_rope_table, -sin) if torch.is_grad_enabled() else (_OPS._apply_rope_table_backward, sin)
    turned_back = turn(*grads, cos, signed, positions, interleaved=interleaved)
    grad_tables = []
    if any(needs_grad[2:]):
        rows = None if positions is None else reference.positions_by_token(positions, grads[0])
        by_token = reference.cos_sin_backward(grads, inputs, cos.shape[-1], interleaved)
        grad_tables = [reference.table_backward(grad, cos, rows) for grad in by_token]
    return *where_used(turned_back, grad_q, grad_k), *grad_tables


def _define_forms(name: str, angles: str, plain: type[_Rope], in_place: type[_Rope], backward: type[_Rope]) -> None:
    rotation = functools.partial(define, parallelism=HeadsOrTokens())
    pure = f"(Tensor q, Tensor k, {angles}) -> (Tensor, Tensor)"
    rotation(f"{name}{pure}", plain, autocast=casts.widen_pair)
    rotation(f"{name}_inplace(Tensor(a!) q, Tensor(b!) k, {angles}) -> ()", in_place, out_of_place=name)
    rotation(f"_{name}_backward{pure}", backward, derivative=Derivative.UNNEEDED)


_define_forms(
    "apply_rope",
    "Tensor positions, float base=10000.0, Tensor? inv_freq=None, *, "
    "bool interleaved=True, int? rotary_dim=None, float scale=1.0",
    _ComputedRope,
    _ComputedRopeInPlace,
    _ComputedRopeBackward,
)
_define_forms(
    "apply_rope_table",
    "Tensor cos, Tensor sin, Tensor? positions=None, *, bool interleaved",
    TableRope,
    _TableRopeInPlace,
    _TableRopeBackward,
)
