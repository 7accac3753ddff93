"""In most ops a producer makes rows of floats, and an encoder stores them.

Each stage is written once, here and in `cute_kernels`, so a fused op has the bits of its parts by construction.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.casts import Casts
from torch_blockops.ops.formats import BlockFormat
from torch_blockops.ops.parallelism import Elements, Rows
from torch_blockops.ops.registry import Backward, Call, Outputs

# A stage's name and options in `cute_kernels.rowwise`, its tensors, and its scalars.
KernelStage = tuple[tuple[Any, ...], tuple[Tensor | None, ...], tuple[float, ...]]


class Stage:
    """The class variables are a stage's share of a fused op's schema. `__init__` takes them in this order."""

    tensor_arguments: ClassVar[tuple[str, ...]]
    scalar_arguments: ClassVar[tuple[str, ...]] = ()
    keyword_arguments: ClassVar[tuple[str, ...]] = ()


class Producer(Stage):
    """`lead` is its first tensor, and `shape` and `dtype` are those of the rows that it makes."""

    name: ClassVar[str]
    # Its own op and its fused quantizers share these two.
    parallelism: ClassVar[Rows]
    autocast: ClassVar[Casts | None] = None
    # How many outputs it returns after the encoder's.
    side_outputs: ClassVar[int] = 0
    lead_name: ClassVar[str] = "x"

    lead: Tensor
    shape: Sequence[int]
    dtype: torch.dtype

    def _set_lead(self, op: str, lead: Tensor) -> None:
        self.lead, self.shape, self.dtype = lead, lead.shape, lead.dtype
        checks.dtype(op, self.lead_name, self.dtype, checks.FLOAT_DTYPES)

    def allocate_rows(self) -> Tensor:
        return torch.empty_like(self.lead, memory_format=torch.contiguous_format)

    def allocate(self) -> tuple[Tensor, ...]:
        """Return the side outputs, unwritten."""
        return ()

    def reference(self) -> tuple[Tensor, ...]:
        """Return the rows, and then the side outputs."""
        raise NotImplementedError

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        raise NotImplementedError

    def backward(self, *side_outputs: Tensor) -> Backward:
        """The formula takes the gradients of the rows and of the side outputs."""
        raise NotImplementedError

    def side_backward(self) -> Backward:
        """The formula takes the gradients of the side outputs alone, as when the rows are quantized."""
        raise NotImplementedError


class Unchanged(Producer):
    name = "quantize"
    tensor_arguments = ("Tensor x",)
    parallelism = Elements("x")

    def __init__(self, op: str, x: Tensor) -> None:
        self._set_lead(op, x)

    def reference(self) -> tuple[Tensor, ...]:
        return (self.lead,)

    def kernel(self, *side_outputs: Tensor) -> KernelStage:
        return ("load",), (self.lead,), ()


class Encoder(Stage):
    """Stores the rows as they are. The number formats derive from it."""

    format: ClassVar[BlockFormat]
    # What follows the format in its ops' names.
    suffix: ClassVar[str] = ""
    # For each pair of data and scales that it returns, whether that is of the transpose.
    transposes: Sequence[bool] = (False,)

    def allocate(self, rows: Producer) -> tuple[Tensor, ...]:
        return (rows.allocate_rows(),)

    def reference(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (rows,)

    def kernel(self, *outputs: Tensor) -> KernelStage:
        return ("store",), outputs, ()

    def launch(self, rows: KernelStage, *outputs: Tensor) -> Any:
        return gpu.kernels.rowwise.launch(rows, self.kernel(*outputs))


_STORE = Encoder()


class RowwiseCall(Call):
    def __init__(self, producer: Producer, encoder: Encoder = _STORE) -> None:
        self.producer, self.encoder = producer, encoder
        self.device, self.dtype = producer.lead.device, producer.dtype

    def allocate(self) -> Outputs:
        return _returned(self.encoder.allocate(self.producer) + self.producer.allocate())

    def reference(self) -> Outputs:
        rows, *side_outputs = self.producer.reference()
        return _returned((*self.encoder.reference(rows), *side_outputs))

    def launch(self, outputs: Tensor | tuple[Tensor, ...]) -> Any:
        outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
        split = len(outputs) - self.producer.side_outputs
        return self.encoder.launch(self.producer.kernel(*outputs[split:]), *outputs[:split])

    def backward(self, outputs: Tensor | tuple[Tensor, ...]) -> Backward:
        return self.producer.backward(*outputs[1:] if isinstance(outputs, tuple) else ())


def _returned(outputs: tuple[Tensor, ...]) -> Outputs:
    return outputs if len(outputs) > 1 else outputs[0]
