"""What the consumer warps do with each stage."""

from cute_kernels.gemm.mainloops.mainloop import MainLoop
from cute_kernels.gemm.mainloops.mma_sync import MmaSyncLoop
from cute_kernels.gemm.mainloops.wgmma import WgmmaLoop

__all__ = ["MainLoop", "MmaSyncLoop", "WgmmaLoop"]
