"""What is measured: LLaMA-3-8B's shapes in bf16. To add an op, add a `Case` to the list at the end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks import checks, formulas, peers
from benchmarks.contender import Contender, ours
from benchmarks.formulas import EPS, ROPE_BASE
from benchmarks.results import LARGE, label
from benchmarks.timing import Function

DEVICE = "cuda"
HIDDEN, MLP, Q_HEADS, K_HEADS, HEAD_DIM = 4096, 14336, 32, 8, 128

Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class Case:
    inputs: Callable[[int], Tensors]
    """Makes the inputs for a number of tokens."""
    formula: Function
    ours: Sequence[Contender]
    """An op, and its in-place form if it has one. Both meet the same peers."""
    peers: Sequence[Contender]
    variant: str = ""
    only_at: int | None = None
    check: Callable[[Tensors, Tensors], None] | None = None
    """Takes outputs and inputs, and raises if they are wrong. By default they must be near the formula's."""

    @property
    def name(self) -> str:
        return label(self.ours[0].name, self.variant)

    def verify(self, outputs: Tensors, inputs: Tensors) -> None:
        if self.check:
            self.check(outputs, inputs)
        else:
            checks.check_floats(outputs, checks.as_tuple(self.formula(*inputs)))


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def norm_inputs(rows: int, width: int = HIDDEN) -> Tensors:
    return _normal(rows, width), 1 + _normal(width) / 4


def _add_norm_inputs(tokens: int) -> Tensors:
    return _normal(tokens, HIDDEN), *norm_inputs(tokens)


def _plain_inputs(tokens: int) -> Tensors:
    return (_normal(tokens, HIDDEN),)


def _swiglu_inputs(tokens: int) -> Tensors:
    return (_normal(tokens, 2 * MLP),)


def _rope_inputs(tokens: int) -> Tensors:
    positions = torch.arange(tokens, dtype=torch.int32, device=DEVICE)
    inv_freq = ROPE_BASE ** -(torch.arange(0, HEAD_DIM, 2, device=DEVICE) / HEAD_DIM)
    return _normal(tokens, Q_HEADS, HEAD_DIM), _normal(tokens, K_HEADS, HEAD_DIM), positions, inv_freq


def _rope_table_inputs(tokens: int) -> Tensors:
    q, k, positions, inv_freq = _rope_inputs(tokens)
    return q, k, *formulas.cos_sin(positions, inv_freq), positions


def _rms_norm(width: int = HIDDEN) -> Case:
    return Case(
        lambda tokens: norm_inputs(tokens * HIDDEN // width, width),
        formulas.rms_norm,
        [ours("rms_norm", lambda op, x, w: op(x, w, EPS))],
        peers.rms_norm(),
        variant="" if width == HIDDEN else f"width{width}",
        only_at=None if width == HIDDEN else LARGE,
    )


def _rope(interleaved: bool) -> Case:
    def formula(q: Tensor, k: Tensor, positions: Tensor, inv_freq: Tensor) -> Tensors:
        return formulas.rope(q, k, *formulas.cos_sin(positions, inv_freq), interleaved)

    def call(op: Function, q: Tensor, k: Tensor, positions: Tensor, _inv_freq: Tensor) -> Tensors:
        return op(q, k, positions, ROPE_BASE, interleaved=interleaved) or (q, k)

    forms = [ours("apply_rope", call), ours("apply_rope_inplace", call)]
    return Case(_rope_inputs, formula, forms, peers.rope(formula, interleaved), "interleaved" if interleaved else "")


def _rope_table(interleaved: bool) -> Case:
    def formula(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensors:
        return formulas.rope(q, k, cos[positions], sin[positions], interleaved)

    def call(op: Function, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensors:
        return op(q, k, cos, sin, positions, interleaved=interleaved) or (q, k)

    forms = [ours("apply_rope_table", call), ours("apply_rope_table_inplace", call)]
    variant = "interleaved" if interleaved else ""
    return Case(_rope_table_inputs, formula, forms, peers.rope_table(formula, interleaved), variant)


def _to_nvfp4(
    op: str,
    producer_inputs: Callable[[int], Tensors],
    producer: Function,
    call: Function,
    *,
    swizzled: bool = False,
    eager_producer: Function | None = None,
    more_peers: Sequence[Contender] = (),
) -> Case:
    """A case that quantizes the first output of `producer`. The global scale is its last input."""

    def produce(*inputs: Tensor) -> Tensors:
        return checks.as_tuple(producer(*inputs))

    def make_inputs(tokens: int) -> Tensors:
        inputs = producer_inputs(tokens)
        return *inputs, formulas.nvfp4_global_scale(produce(*inputs)[0])

    def quantizing(first_step: Function) -> Function:
        def formula(*inputs: Tensor) -> Tensors:
            y, *rest = checks.as_tuple(first_step(*inputs[:-1]))
            return *formulas.quantize_nvfp4(y, inputs[-1], swizzled), *rest

        return formula

    def check(outputs: Tensors, inputs: Tensors) -> None:
        y, *rest = produce(*inputs[:-1])
        checks.check_nvfp4(outputs[0], outputs[1], y, inputs[-1], swizzled)
        checks.check_floats(outputs[2:], rest)

    formula, eager = quantizing(producer), quantizing(eager_producer or producer)
    return Case(
        make_inputs,
        formula,
        [ours(op, lambda f, *inputs: call(f, *inputs, scale_layout="swizzled" if swizzled else "row"))],
        [*more_peers, peers.torchao_quantize(produce, swizzled), *peers.pytorch(formula, eager)],
        variant="swizzled" if swizzled else "",
        check=check,
    )


def _quantize_nvfp4(swizzled: bool) -> Case:
    return _to_nvfp4(
        "quantize_nvfp4",
        _plain_inputs,
        lambda x: x,
        lambda op, x, g, **layout: op(x, g, **layout),
        swizzled=swizzled,
        more_peers=[] if swizzled else [peers.quack_quantize()],
    )


def _add_rms_norm_nvfp4(swizzled: bool) -> Case:
    return _to_nvfp4(
        "fused_add_rms_norm_nvfp4",
        _add_norm_inputs,
        formulas.add_rms_norm,
        lambda op, x, r, w, g, **layout: op(x, r, w, g, EPS, **layout),
        swizzled=swizzled,
        eager_producer=formulas.eager_add_rms_norm,
    )


def _dequantize_nvfp4(swizzled: bool) -> Case:
    def make_inputs(tokens: int) -> Tensors:
        x = _normal(tokens, HIDDEN)
        global_scale = formulas.nvfp4_global_scale(x)
        return *formulas.quantize_nvfp4(x, global_scale, swizzled), global_scale

    def formula(data: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
        return formulas.dequantize_nvfp4(data, scales, global_scale, swizzled)

    form = ours("dequantize_nvfp4", lambda op, *inputs: op(*inputs, scale_layout="swizzled" if swizzled else "row"))
    return Case(make_inputs, formula, [form], peers.dequantize_nvfp4(formula, swizzled), "swizzled" if swizzled else "")


_CASES = [
    _rms_norm(),
    Case(
        _add_norm_inputs,
        formulas.add_rms_norm,
        [
            ours("fused_add_rms_norm", lambda op, x, r, w: op(x, r, w, EPS)),
            ours("fused_add_rms_norm_inplace", lambda op, x, r, w: (op(x, r, w, EPS), r)),
        ],
        peers.add_rms_norm(),
    ),
    Case(_swiglu_inputs, formulas.swiglu, [ours("swiglu", lambda op, x: op(*x.chunk(2, -1)))], peers.swiglu()),
    _rope(interleaved=False),
    _rope(interleaved=True),
    _rope_table(interleaved=False),
    _rope_table(interleaved=True),
    Case(
        _plain_inputs,
        formulas.nvfp4_global_scale,
        [ours("nvfp4_global_scale", lambda op, x: op(x))],
        peers.nvfp4_global_scale(),
    ),
    _quantize_nvfp4(swizzled=False),
    _quantize_nvfp4(swizzled=True),
    _dequantize_nvfp4(swizzled=False),
    _dequantize_nvfp4(swizzled=True),
    _to_nvfp4(
        "rms_norm_nvfp4",
        norm_inputs,
        formulas.rms_norm,
        lambda op, x, w, g, **layout: op(x, w, g, EPS, **layout),
        eager_producer=formulas.eager_rms_norm,
    ),
    _add_rms_norm_nvfp4(swizzled=False),
    _add_rms_norm_nvfp4(swizzled=True),
    _to_nvfp4(
        "swiglu_nvfp4", _swiglu_inputs, formulas.swiglu, lambda op, x, g, **layout: op(*x.chunk(2, -1), g, **layout)
    ),
    *(_rms_norm(width) for width in (128, 576, 2880, 8192, 16384)),
]
CASES = {case.name: case for case in _CASES}
