"""Other libraries' forms of each op, with their default launch settings and the input layout that they prefer."""

from benchmarks.contender import Contender
from benchmarks.timing import Function

# C++ builds of about a minute, by how a peer's source begins: (builder, *arguments).
SLOW_BUILDS = {
    "flashinfer.rope:": ("flashinfer.rope:get_rope_module",),
    "flashinfer.activation:silu": ("flashinfer.activation:get_act_and_mul_module", "silu"),
    "flashinfer.activation:gelu_tanh": ("flashinfer.activation:get_act_and_mul_module", "gelu_tanh"),
    "flashinfer.norm:fused_add_rmsnorm_fp8_block_quant": ("flashinfer.norm:get_norm_module",),
    "flashinfer.quantization.fp4_quantization:nvfp4_kv_dequantize": (
        "flashinfer.quantization.fp4_quantization:get_fp4_kv_dequantization_module",
    ),
}


def pytorch(formula: Function, eager: Function | None = None) -> list[Contender]:
    return [Contender("Inductor", formula, compiled=True), Contender("eager", eager or formula)]
