from torch import Tensor

from cute_kernels.core.operands import with_dense_rows
from cute_kernels.core.tile import ceil_div
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps
from cute_kernels.sweep.kernel import ROWS, SweepKernel
from cute_kernels.sweep.scales import SEARCHES


def launch(weight: Tensor, factor: Tensor, data: Tensor, scales: Tensor, format: str) -> device.Launch | None:
    if weight.numel() == 0:
        return None
    width = weight.shape[-1]
    matrix, factor = weight.reshape(-1, width), with_dense_rows(factor)
    # The tensor itself where it can be, since a replay knows only the call's own tensors.
    tensors = weight if matrix.data_ptr() == weight.data_ptr() else matrix, factor, data, scales
    steps = Steps(tensors, weight.get_device())
    errors = steps.scratch(ceil_div(len(matrix), ROWS) * ROWS * width)
    kernel = SweepKernel(steps.architecture, weight.dtype, SEARCHES[format])
    steps.add(kernel, [0, 1, 2, 3, errors], [*matrix.stride(), factor.stride(0), len(matrix), width])
    return steps.run(tensors)
