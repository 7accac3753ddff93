"""Products of few rows of 16-bit floats and a weight, which is read once, in the layout in which it is stored.

One product is a weight format (`weights/`), a main loop (`mainloops/`), a loader (`loads`), and a prologue and an
epilogue, composed by `kernel`. The weight is the tensor cores' A operand, and x is their B operand.
"""

from cute_kernels.gemm.many_rows.tuning import LEAST_FP8_ROWS
from cute_kernels.gemm.plan import launch, takes, takes_norm

__all__ = ["LEAST_FP8_ROWS", "launch", "takes", "takes_norm"]
