"""Peers of the quantizers and decoders.

FlashInfer's FP4 quantizers and torchao's Triton MX quantizers are absent because they need Blackwell.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import formulas
from benchmarks.contender import Contender
from benchmarks.formats import FP8, MX, NVFP4, Format
from benchmarks.formulas import EPS
from benchmarks.peers import pytorch
from benchmarks.timing import Function

_TORCHAO_NVFP4 = "torchao.prototype.mx_formats.nvfp4_tensor"
_TORCHAO_MX = "torchao.prototype.mx_formats.mx_tensor"
_TORCHAO_TRAINING = "torchao.prototype.blockwise_fp8_training.kernels"
_TORCHAO_INFERENCE = "torchao.kernel.blockwise_quantization"
_QUACK = "quack.blockscaled.quantize"
_MX_ELEMENTS = {4: torch.float4_e2m1fn_x2, 8: torch.float8_e4m3fn}


def nvfp4_global_scale() -> list[Contender]:
    return [
        Contender("torchao", lambda f, x: f(x.abs().max()), f"{_TORCHAO_NVFP4}:per_tensor_amax_to_scale"),
        *pytorch(formulas.nvfp4_global_scale, lambda x: torch.linalg.vector_norm(x, torch.inf).float() / 2688),
    ]


def quantizers(form: Format) -> list[Contender]:
    """Those that take no producer."""
    match form:
        case NVFP4(swizzled=False):
            return [Contender("quack compiled", lambda f, x, g: f(x, 16, g)[:2], f"{_QUACK}:to_nvfp4_compiled")]
        case MX(bits=4, swizzled=False):
            return [Contender("quack compiled", lambda f, x: f(x), f"{_QUACK}:to_mxfp4_compiled")]
        case MX(bits=8, swizzled=swizzled):
            flashinfer = Contender(
                "FlashInfer",
                lambda f, x: f(x, is_sf_swizzled_layout=swizzled),
                "flashinfer.quantization.kernels.mxfp8_quantize:mxfp8_quantize_cute_dsl",
            )
            quack = Contender("quack compiled", lambda f, x: f(x), f"{_QUACK}:to_mx_compiled")
            return [flashinfer] if swizzled else [flashinfer, quack]
        case FP8(block_rows=1, column=False, ue8m0=False, whole_rows=False):
            return [
                Contender(
                    "FlashInfer",
                    lambda f, x: f(x, 128, backend="specialized"),
                    "flashinfer.quantization.fp8_quantization:per_token_group_quant_8bit",
                ),
                Contender("torchao", lambda f, x: f(x), f"{_TORCHAO_INFERENCE}:fp8_blockwise_act_quant"),
            ]
        case FP8(block_rows=1, column=True, ue8m0=False):
            return [_torchao_training(lambda kernels, x: kernels.triton_fp8_blockwise_act_quant_lhs(x))]
        case FP8(block_rows=128, ue8m0=False):
            # These scales are too few for their layout to matter, so both layouts meet the same kernels.
            return [
                Contender(
                    "torchao training",
                    lambda f, x: [output.t() for output in f(x)],
                    f"{_TORCHAO_TRAINING}:triton_fp8_blockwise_weight_quant_transposed_rhs",
                ),
                Contender("torchao", lambda f, x: f(x), f"{_TORCHAO_INFERENCE}:fp8_blockwise_weight_quant"),
            ]
    return []


def compiled_with(producer: Function, form: Format) -> list[Contender]:
    """torchao's NVFP4 and MX quantizers are plain PyTorch, meant to be compiled together with what comes before."""

    def laid_out(torchao: Any, scales: Tensor, swizzled: bool) -> Tensor:
        # As bytes, since Inductor cannot pad FP8 on every back end.
        return torchao.to_blocked(scales.view(torch.uint8)).view(scales.dtype) if swizzled else scales

    def nvfp4(torchao: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        y, *rest = producer(*inputs[:-1])
        scales, data = torchao.nvfp4_quantize(y, 16, inputs[-1])
        return data, laid_out(torchao, scales, swizzled), *rest

    def mx(torchao: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        y, *rest = producer(*inputs)
        scales, data = torchao.to_mx(y, _MX_ELEMENTS[bits], 32)
        return data, laid_out(torchao, scales.view(torch.uint8), swizzled), *rest

    match form:
        case NVFP4(swizzled=swizzled):
            return [Contender("torchao compiled", nvfp4, _TORCHAO_NVFP4, compiled=True)]
        case MX(bits=bits, swizzled=swizzled):
            return [Contender("torchao compiled", mx, _TORCHAO_MX, compiled=True)]
    return []


def add_rms_norm_fp8() -> list[Contender]:
    def flashinfer(f: Function, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        rows, width = x.shape
        data = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(width // 128, rows + -rows % 4, dtype=torch.float32)
        f(data, scales, torch.empty_like(x), x, residual, weight, EPS)  # It always stores the norm's output too.
        return data, scales.t()[:rows], residual

    source = "flashinfer.norm:fused_add_rmsnorm_fp8_block_quant"
    return [Contender("FlashInfer in place", flashinfer, source, in_place=True, on_request=True)]


def fp8_transposed(dual: bool) -> list[Contender]:
    def call(kernels: Any, x: Tensor) -> tuple[Tensor, ...]:
        plain = kernels.triton_fp8_blockwise_act_quant_lhs(x) if dual else ()
        return *plain, *kernels.triton_fp8_blockwise_act_quant_transposed_lhs(x)

    return [replace(_torchao_training(call), tuned_kernels=1 + dual)]


def decoders(form: Format) -> list[Contender]:
    match form:
        case NVFP4(swizzled=swizzled):
            torchao = Contender(
                "torchao compiled",
                lambda tensor, data, s, g: tensor(data, s, 16, torch.bfloat16, g, None, swizzled).dequantize(),
                f"{_TORCHAO_NVFP4}:NVFP4Tensor",
                compiled=True,
            )
            flashinfer = Contender(
                "FlashInfer",
                lambda f, data, scales, g: f(data, scales.view(torch.uint8), g.view(1)),
                "flashinfer.quantization.fp4_quantization:nvfp4_kv_dequantize",
            )
            return [torchao] if swizzled else [flashinfer, torchao]
        case MX(bits=bits, swizzled=False):
            torchao = Contender(
                "torchao compiled",
                lambda f, data, scales: f(data, scales, _MX_ELEMENTS[bits], 32, torch.bfloat16),
                f"{_TORCHAO_MX}:to_dtype",
                compiled=True,
            )
            triton = Contender(
                "torchao",
                lambda f, data, scales: f(data, scales, torch.bfloat16),
                "torchao.prototype.mx_formats.kernels:triton_mxfp8_dequant_dim0",
                tuned_kernels=2,
                on_request=True,
            )
            return [torchao, triton] if bits == 8 else [torchao]
        case FP8(block_rows=128, column=False, ue8m0=False):
            return [Contender("torchao", _with_bf16_default, f"{_TORCHAO_INFERENCE}:fp8_blockwise_weight_dequant")]
    return []


def fp8_linear(x_format: FP8, weight_format: FP8) -> list[Contender]:
    def scaled_mm(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
        kinds = F.ScalingType
        return F.scaled_mm(x, weight.t(), x_scales, kinds.BlockWise1x128, weight_scales.t(), kinds.BlockWise128x128)

    def decoded(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> tuple[Tensor, Tensor]:
        return x_format.decode(x, x_scales).contiguous(), weight_format.decode(weight, weight_scales)

    return [Contender("F.scaled_mm", scaled_mm), Contender("bf16 F.linear", F.linear, arrange=decoded)]


def _torchao_training(call: Function) -> Contender:
    return Contender("torchao training", call, _TORCHAO_TRAINING, tuned_kernels=1)


def _with_bf16_default(function: Function, *arguments: Tensor) -> Any:
    """torchao's decoder writes the default dtype."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        return function(*arguments)
    finally:
        torch.set_default_dtype(previous)
