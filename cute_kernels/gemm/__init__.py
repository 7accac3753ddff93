"""Products of rows of floats and a weight, which is read in the layout in which it is stored.

A product of few rows is a weight format (`weights/`), a main loop (`mainloop`), a loader (`loads`), a prologue and an
epilogue, composed by `kernel`. `many_rows/` takes the same formats. The weight is the tensor cores' A operand, and x
is their B operand.
"""

from cute_kernels.gemm.many_rows.tuning import LEAST_FP8_ROWS
from cute_kernels.gemm.plan import launch, takes, takes_norm

__all__ = ["LEAST_FP8_ROWS", "launch", "takes", "takes_norm"]
