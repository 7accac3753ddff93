"""Modules built on the operators. The names in `__all__` are the public interface."""

from torch_blockops.nn.fp8_linear import FP8Linear
from torch_blockops.nn.mxfp4_linear import MXFP4Linear
from torch_blockops.nn.norm import RMSNorm
from torch_blockops.nn.nvfp4_linear import NVFP4Linear
from torch_blockops.nn.rope import RotaryEmbedding
from torch_blockops.nn.rope_scaling import Llama3Scaling, YarnScaling

__all__ = ["FP8Linear", "Llama3Scaling", "MXFP4Linear", "NVFP4Linear", "RMSNorm", "RotaryEmbedding", "YarnScaling"]
