"""Modules built on the operators. The names in `__all__` are the public interface."""

from torch_blockops.nn.norm import RMSNorm
from torch_blockops.nn.rope import RotaryEmbedding
from torch_blockops.nn.rope_scaling import Llama3Scaling, YarnScaling

__all__ = ["Llama3Scaling", "RMSNorm", "RotaryEmbedding", "YarnScaling"]
