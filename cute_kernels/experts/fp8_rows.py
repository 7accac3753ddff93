"""The row kernel as a step of the experts' plan: it rounds a product's input to E4M3, with a scale for each row."""

import torch

from cute_kernels.core.operands import contiguous
from cute_kernels.formats.fp8 import EncodeRows
from cute_kernels.rowwise.kernel import plan_kernel
from cute_kernels.rowwise.producers.load import Load
from cute_kernels.runtime.steps import Steps


def add_quantizer(steps: Steps, x: int, dtype: torch.dtype, rows: int, width: int) -> tuple[int, int]:
    """Return the places of the data and the scales."""
    encoder = EncodeRows(torch.float8_e4m3fn, "row", "fp32")
    kinds = (dtype, (rows, width)), (encoder.dtype, (rows, width)), (torch.float32, (rows, 1))
    kernel, arguments = plan_kernel(Load(), encoder, [contiguous(*each) for each in kinds], steps.architecture)
    outputs = steps.scratch(rows * width // 4), steps.scratch(rows)
    steps.add(kernel, (x, *outputs), [*arguments, 0.0])
    return outputs
