"""The row kernel as a step of the experts' plan: it rounds a product's input to E4M3, with a scale for each row."""

import torch

from cute_kernels.core import occupancy
from cute_kernels.core.operands import RowOperands, contiguous
from cute_kernels.formats.fp8 import EncodeRows
from cute_kernels.rowwise import tuning
from cute_kernels.rowwise.kernel import RowKernel
from cute_kernels.rowwise.producers.load import Load
from cute_kernels.runtime.steps import Steps


def add_quantizer(steps: Steps, x: int, dtype: torch.dtype, rows: int, width: int) -> tuple[int, int]:
    """Return the places of the data and the scales."""
    producer, encoder = Load(), EncodeRows(torch.float8_e4m3fn, "row", "fp32")
    kinds = (dtype, (rows, width)), (encoder.dtype, (rows, width)), (torch.float32, (rows, 1))
    operands, arguments = RowOperands.plan([contiguous(*each) for each in kinds], producer.roles() + encoder.roles())
    schedule = tuning.whole_rows(width, dtype.itemsize, 1, encoder, rows * width < occupancy.FEW_VALUES)
    outputs = steps.scratch(rows * width // 4), steps.scratch(rows)
    kernel = RowKernel(steps.architecture, producer, encoder, dtype, operands, schedule)
    steps.add(kernel, (x, *outputs), [*arguments, 0.0])
    return outputs
