"""The operators between a transformer's matrix products, registered as `torch.ops.blockops.*`.

The names in `__all__` are the public interface. Submodules and `cute_kernels` are internal.
"""

from torch_blockops import ops as _ops  # noqa: F401  (registers the operators)
from torch_blockops.functional.activation import swiglu
from torch_blockops.functional.norm import fused_add_rms_norm, fused_add_rms_norm_inplace, rms_norm
from torch_blockops.functional.nvfp4 import (
    dequantize_nvfp4,
    fused_add_rms_norm_nvfp4,
    norm_global_scale,
    nvfp4_global_scale,
    quantize_nvfp4,
    rms_norm_nvfp4,
    swiglu_nvfp4,
)
from torch_blockops.functional.rope import apply_rope, apply_rope_inplace, apply_rope_table, apply_rope_table_inplace

__version__ = "0.1.0"

__all__ = [
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_table",
    "apply_rope_table_inplace",
    "dequantize_nvfp4",
    "fused_add_rms_norm",
    "fused_add_rms_norm_inplace",
    "fused_add_rms_norm_nvfp4",
    "norm_global_scale",
    "nvfp4_global_scale",
    "quantize_nvfp4",
    "rms_norm",
    "rms_norm_nvfp4",
    "swiglu",
    "swiglu_nvfp4",
]
