"""Importing this package registers `torch.ops.blockops.*`."""

from torch_blockops.ops import (  # noqa: F401
    activation,
    attention,
    block_scaled,
    cross_entropy,
    fp8,
    fp8_linear,
    fp8_weight_linear,
    fused_linear,
    lp,
    mx,
    mxfp4_linear,
    norm,
    nvfp4,
    nvfp4_linear,
    pool,
    qk_norm_rope,
    rope,
    sampling,
    sweep,
    w4a8_linear,
)
