"""The norms, SwiGLU and RoPE."""

from torch import Tensor

from benchmarks import formulas
from benchmarks.cases import inputs
from benchmarks.cases.case import Case, Tensors
from benchmarks.cases.inputs import HIDDEN
from benchmarks.contender import ours
from benchmarks.formulas import EPS, ROPE_BASE
from benchmarks.peers import floats as peers
from benchmarks.peers import pytorch
from benchmarks.results import LARGE
from benchmarks.timing import Function


def _rms_norm(width: int = HIDDEN) -> Case:
    return Case(
        lambda tokens: inputs.norm(tokens * HIDDEN // width, width),
        formulas.rms_norm,
        [ours("rms_norm", lambda op, x, w: op(x, w, EPS))],
        peers.rms_norm(),
        variant="" if width == HIDDEN else f"width{width}",
        only_at=() if width == HIDDEN else [LARGE],
    )


def _rope(interleaved: bool) -> Case:
    def formula(q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor) -> Tensors:
        return formulas.rope(q, k, *formulas.cos_sin(positions, inv_freq), interleaved)

    def call(op: Function, q: Tensor, k: Tensor, positions: Tensor, _inv_freq: Tensor) -> Tensors:
        return op(q, k, positions, ROPE_BASE, interleaved=interleaved) or (q, k)

    forms = [ours("apply_rope", call), ours("apply_rope_inplace", call)]
    return Case(inputs.rope, formula, forms, peers.rope(formula, interleaved), "interleaved" if interleaved else "")


def _rope_table(interleaved: bool) -> Case:
    def formula(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensors:
        return formulas.rope(q, k, cos[positions], sin[positions], interleaved)

    def call(op: Function, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensors:
        return op(q, k, cos, sin, positions, interleaved=interleaved) or (q, k)

    forms = [ours("apply_rope_table", call), ours("apply_rope_table_inplace", call)]
    variant = "interleaved" if interleaved else ""
    return Case(inputs.rope_table, formula, forms, peers.rope_table(formula, interleaved), variant)


CASES = [
    _rms_norm(),
    *(_rms_norm(width) for width in (128, 576, 2880, 8192, 16384)),
    Case(
        inputs.add_norm,
        formulas.add_rms_norm,
        [
            ours("fused_add_rms_norm", lambda op, x, r, w: op(x, r, w, EPS)),
            ours("fused_add_rms_norm_inplace", lambda op, x, r, w: (op(x, r, w, EPS), r)),
        ],
        peers.add_rms_norm(),
    ),
    Case(
        inputs.add_norm,
        formulas.rms_norm_add,
        [ours("rms_norm_add", lambda op, x, r, w: op(x, r, w, EPS))],
        pytorch(formulas.rms_norm_add),
    ),
    Case(inputs.swiglu, formulas.swiglu, [ours("swiglu", lambda op, x: op(*x.chunk(2, -1)))], peers.swiglu()),
    _rope(interleaved=False),
    _rope(interleaved=True),
    _rope_table(interleaved=False),
    _rope_table(interleaved=True),
]
