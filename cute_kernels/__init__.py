"""The CuTe DSL kernels behind `torch_blockops`. Internal: they trust their caller to have checked the arguments."""

from cute_kernels import (
    block_scaled,
    fp8_tiles,
    global_scale,
    norm_backward,
    normalize,
    nvfp4_linear,
    pool,
    qk_norm_rope,
    rope,
    rows,
    softmax_statistics,
)

__all__ = [
    "block_scaled",
    "fp8_tiles",
    "global_scale",
    "norm_backward",
    "normalize",
    "nvfp4_linear",
    "pool",
    "qk_norm_rope",
    "rope",
    "rows",
    "softmax_statistics",
]
