"""The quantizers, as every producer before every format, and the ops that read their outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import checks, formulas
from benchmarks.cases import inputs as make
from benchmarks.cases.case import Case, Tensors
from benchmarks.contender import Contender, ours
from benchmarks.formats import FP8, MX, NVFP4, BlockScaled, Format
from benchmarks.formulas import EPS
from benchmarks.peers import pytorch
from benchmarks.peers import quantized as peers
from benchmarks.results import LARGE
from benchmarks.timing import Function


@dataclass(frozen=True)
class Producer:
    name: str
    inputs: Callable[[int], Tensors]
    formula: Function
    eager: Function
    arguments: Function
    """Turns a case's inputs, with NVFP4's global scale last, into our op's positional arguments."""


_PLAIN = Producer("quantize", make.plain, lambda x: x, lambda x: x, lambda *inputs: inputs)
_TILES = replace(_PLAIN, inputs=make.whole_tiles)
_NORM = Producer("rms_norm", make.norm, formulas.rms_norm, formulas.eager_rms_norm, lambda *inputs: (*inputs, EPS))
_ADD_NORM = Producer(
    "fused_add_rms_norm", make.add_norm, formulas.add_rms_norm, formulas.eager_add_rms_norm, _NORM.arguments
)
_SWIGLU = Producer("swiglu", make.swiglu, formulas.swiglu, formulas.swiglu, lambda x, *g: (*x.chunk(2, -1), *g))

_FP8_COLUMN, _FP8_TILES = FP8(column=True), FP8(block_rows=128)


def _quantize(form: Format, producer: Producer = _PLAIN, more_peers: Sequence[Contender] = (), **options: Any) -> Case:
    has_global_scale = isinstance(form, NVFP4)
    options |= form.options

    def split(inputs: Tensors) -> tuple[Tensors, Tensors]:
        return (inputs[:-1], inputs[-1:]) if has_global_scale else (inputs, ())

    def produce(*inputs: Tensor) -> Tensors:
        return checks.as_tuple(producer.formula(*inputs))

    def make_inputs(tokens: int) -> Tensors:
        inputs = producer.inputs(tokens)
        return (*inputs, formulas.nvfp4_global_scale(produce(*inputs)[0])) if has_global_scale else inputs

    def quantizing(first_step: Function) -> Function:
        def formula(*inputs: Tensor) -> Tensors:
            tensors, global_scale = split(inputs)
            y, *rest = checks.as_tuple(first_step(*tensors))
            return *form.encode(y, *global_scale), *rest

        return formula

    def check(outputs: Tensors, inputs: Tensors) -> None:
        tensors, global_scale = split(inputs)
        y, *rest = produce(*tensors)
        checks.check_quantized(form, outputs[0], outputs[1], y, *global_scale)
        checks.check_floats(outputs[2:], rest)

    def call(op: Function, *inputs: Tensor) -> Tensors:
        data, *rest = op(*producer.arguments(*inputs), **options)
        return data.view(len(inputs[0]), -1), *rest

    formula = quantizing(producer.formula)
    rivals = [*more_peers, *(peers.quantizers(form) if producer.name == _PLAIN.name else [])]
    rivals += [*peers.compiled_with(produce, form), *pytorch(formula, quantizing(producer.eager))]
    return Case(make_inputs, formula, [ours(f"{producer.name}_{form.name}", call)], rivals, check=check)


def _quantize_nvfp4_mse() -> Case:
    """Its peers compute plain NVFP4, since none of them searches."""
    form = NVFP4()

    def squared_error(outputs: Tensors, inputs: Tensors) -> float:
        x, global_scale = inputs
        searched, plain = (
            (form.decode(data, scales, global_scale).float() - x).square().sum().item()
            for data, scales in (outputs, form.encode(x, global_scale))
        )
        return searched / plain

    return replace(_quantize(form, scale_rule="mse"), squared_error=squared_error)


def _quantize_fp8_transposed(form: FP8, dual: bool, producer: Producer = _TILES) -> Case:
    def produce(first_step: Function, inputs: Tensors) -> tuple[Tensors, Tensors]:
        """The matrices to quantize, and the producer's other outputs."""
        y, *rest = checks.as_tuple(first_step(*inputs))
        return (y, y.t()) if dual else (y.t(),), tuple(rest)

    def quantizing(first_step: Function) -> Function:
        def formula(*inputs: Tensor) -> Tensors:
            matrices, rest = produce(first_step, inputs)
            return *(output for matrix in matrices for output in form.encode(matrix)), *rest

        return formula

    def check(outputs: Tensors, inputs: Tensors) -> None:
        matrices, rest = produce(producer.formula, inputs)
        for place, matrix in enumerate(matrices):
            checks.check_quantized(form, outputs[2 * place], outputs[2 * place + 1], matrix)
        checks.check_floats(outputs[2 * len(matrices) :], rest)

    name, formula = f"{producer.name}_fp8_{'dual' if dual else 'transposed'}", quantizing(producer.formula)
    op = ours(name, lambda op, *inputs: op(*producer.arguments(*inputs), **form.options))
    libraries = peers.fp8_transposed(dual) if form.column and producer is _TILES else []
    rivals = [*libraries, *pytorch(formula, quantizing(producer.eager))]
    return Case(lambda tokens: producer.inputs(tokens + -tokens % 128), formula, [op], rivals, check=check)


def _dequantize(form: Format, producer: Producer = _PLAIN) -> Case:
    def make_inputs(tokens: int) -> Tensors:
        (x,) = producer.inputs(tokens)
        global_scale = (formulas.nvfp4_global_scale(x),) if isinstance(form, NVFP4) else ()
        return *form.encode(x, *global_scale), *global_scale

    def formula(*inputs: Tensor) -> Tensor:
        return form.decode(*inputs)

    def call(op: Function, data: Tensor, scales: Tensor, *global_scale: Tensor) -> Any:
        if isinstance(form, BlockScaled):
            return op(data.flatten(), scales, (len(data), make.HIDDEN), **form.options)
        return op(
            data, scales.view(torch.float8_e8m0fnu) if isinstance(form, MX) else scales, *global_scale, **form.options
        )

    return Case(
        make_inputs, formula, [ours(f"dequantize_{form.name}", call)], [*peers.decoders(form), *pytorch(formula)]
    )


def _fp8_linear() -> Case:
    """Attention's output projection."""

    def make_inputs(tokens: int) -> Tensors:
        return *_FP8_COLUMN.encode(*make.plain(tokens)), *_FP8_TILES.encode(*make.plain(make.HIDDEN))

    def formula(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
        return F.linear(_FP8_COLUMN.decode(x, x_scales), _FP8_TILES.decode(weight, weight_scales))

    op = ours("fp8_linear", lambda op, *inputs: op(*inputs))
    return Case(make_inputs, formula, [op], peers.fp8_linear(_FP8_COLUMN, _FP8_TILES), memory_bound=False)


def _w4a8_linear() -> Case:
    """Attention's output projection, in NVFP4."""
    of_x, of_weight = FP8(whole_rows=True), NVFP4()

    def make_inputs(tokens: int) -> Tensors:
        (weight,) = make.plain(make.HIDDEN)
        global_scale = formulas.nvfp4_global_scale(weight)
        return *of_x.encode(*make.plain(tokens)), *of_weight.encode(weight, global_scale), global_scale

    def decoded(x: Tensor, x_scales: Tensor, *weight: Tensor) -> Tensors:
        return of_x.decode(x, x_scales), of_weight.decode(*weight)

    def formula(x: Tensor, x_scales: Tensor, data: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
        weight = of_weight.decode(data, scales, torch.full_like(global_scale, 1 / 8)).to(torch.float8_e4m3fn)
        return (F.linear(x.float(), weight.float()) * (8 * global_scale * x_scales)).bfloat16()

    op = ours("w4a8_linear", lambda op, *inputs: op(*inputs))
    return Case(make_inputs, formula, [op], [Contender("bf16 F.linear", F.linear, arrange=decoded)], memory_bound=False)


def _variant(name: str, case: Case, only_at: Sequence[int] = (LARGE,)) -> Case:
    return replace(case, variant=name, only_at=only_at)


CASES = [
    Case(
        make.plain,
        formulas.nvfp4_global_scale,
        [ours("nvfp4_global_scale", lambda op, x: op(x))],
        peers.nvfp4_global_scale(),
    ),
    _quantize(NVFP4()),
    _variant("swizzled", _quantize(NVFP4(swizzled=True)), only_at=()),
    _variant("mse", _quantize_nvfp4_mse()),
    _dequantize(NVFP4()),
    _variant("swizzled", _dequantize(NVFP4(swizzled=True)), only_at=()),
    _quantize(NVFP4(), _NORM),
    _variant("swizzled", _quantize(NVFP4(swizzled=True), _NORM)),
    _quantize(NVFP4(), _ADD_NORM),
    _variant("swizzled", _quantize(NVFP4(swizzled=True), _ADD_NORM), only_at=()),
    _quantize(NVFP4(), _SWIGLU),
    *(
        case
        for bits in (4, 8)
        for case in (
            _quantize(MX(bits)),
            _variant("swizzled", _quantize(MX(bits, swizzled=True))),
            _dequantize(MX(bits)),
            *(_quantize(MX(bits), producer) for producer in (_NORM, _ADD_NORM, _SWIGLU)),
        )
    ),
    _quantize(FP8()),
    _variant("column", _quantize(_FP8_COLUMN)),
    _variant("ue8m0-column", _quantize(FP8(column=True, ue8m0=True))),
    _variant("128x128", _quantize(_FP8_TILES, _TILES), only_at=()),
    _variant("128x128-column", _quantize(FP8(block_rows=128, column=True), _TILES)),
    *(
        case
        for dual in (False, True)
        for case in (
            _variant("column", _quantize_fp8_transposed(_FP8_COLUMN, dual), only_at=()),
            _variant("row", _quantize_fp8_transposed(FP8(), dual)),
        )
    ),
    _dequantize(FP8()),
    _variant("128x128", _dequantize(_FP8_TILES, _TILES)),
    _quantize(_FP8_COLUMN, _NORM),
    _quantize(_FP8_COLUMN, _ADD_NORM, peers.add_rms_norm_fp8()),
    _quantize(_FP8_COLUMN, _SWIGLU),
    *(_quantize_fp8_transposed(_FP8_COLUMN, True, producer) for producer in (_NORM, _ADD_NORM, _SWIGLU)),
    *(
        _variant("by-row", _quantize(FP8(whole_rows=True), producer), only_at=())
        for producer in (_PLAIN, _NORM, _ADD_NORM, _SWIGLU)
    ),
    _quantize(BlockScaled()),
    *(_variant(str(size), _quantize(BlockScaled(size))) for size in (16, 256)),
    _variant("int", _quantize(BlockScaled(integer=True))),
    _dequantize(BlockScaled()),
    _fp8_linear(),
    _w4a8_linear(),
]
