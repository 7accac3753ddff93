from torch import Tensor

from torch_blockops.ops.registry import call


def sweep_fp4(weight: Tensor, factor: Tensor, *, format: str = "nvfp4") -> tuple[Tensor, Tensor]:
    """Quantize `[..., K]` rows by GPTQ: round the columns in turn, and let the later ones make up for each error.

    Each block is swept under several scales, and keeps the one with the least loss. It returns data and scales as
    `quantize_nvfp4` does for a global scale of 1, or as `quantize_mxfp4` does.

    Args:
        weight: for NVFP4, already divided by its global scale.
        factor: fp32 `[K, K]`, the upper Cholesky factor of the inverse Hessian, or a multiple of it. What lies below
            the diagonal is ignored.
        format: `"nvfp4"` or `"mxfp4"`.
    """
    return call("sweep_fp4", weight, factor, format=format)
