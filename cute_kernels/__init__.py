"""The CuTe DSL kernels behind `torch_blockops`. Internal: they trust their caller to have checked the arguments."""

from cute_kernels import (
    attention,
    experts,
    gated_delta,
    gemm,
    normalize,
    pool,
    qk_norm_rope,
    quantize,
    rope,
    routing,
    rowwise,
    sampling,
    sweep,
)

__all__ = [
    "attention",
    "experts",
    "gated_delta",
    "gemm",
    "normalize",
    "pool",
    "qk_norm_rope",
    "quantize",
    "rope",
    "routing",
    "rowwise",
    "sampling",
    "sweep",
]
