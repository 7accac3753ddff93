"""The two halves of a row kernel. Each is a frozen dataclass of its compile-time options."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from cutlass import cute

from cute_kernels.core.operands import Geometry, Role
from cute_kernels.core.tile import Lane
from cute_kernels.runtime.device import Architecture

# Takes a lane and its fragments, one a step, already rounded to the dtype that an unfused op would store.
Emit = Callable[[Lane, Sequence[cute.Tensor]], None]
# Makes all of a block's values, and hands them to an `Emit` span by span.
Produce = Callable[[Emit], None]


class Reduction(NamedTuple):
    """A row is dealt out, `vector` values at a time, to `accumulators` sums. It is made from `inputs` tensors."""

    vector: int
    accumulators: int
    inputs: int
    # A wider row does not stay in registers, and is read twice.
    most_values: int = 16384
    # Whether the sum of the inputs is an output too.
    stores_its_sum: bool = False


class Stage:
    scalar_types: ClassVar[tuple[Any, ...]] = ()

    def roles(self) -> tuple[Role, ...]:
        """One for each of its tensors."""
        raise NotImplementedError


class Producer(Stage):
    # How many values an element of its first tensor holds.
    packing: int = 1
    # Whether its rows take their dtype from the output.
    decodes: ClassVar[bool] = False

    def reduction(self, geometries: Sequence[Geometry | None]) -> Reduction | None:
        """How it sums over a row, if it does. One block then takes the whole row."""
        return None

    def prefetch(self, lane: Lane, ahead: int, *arguments: Any) -> None:
        """Start its inputs, `ahead` rows on, on their way to L2."""
        raise NotImplementedError

    def produce(self, lane: Lane, emit: Emit, dtype: Any, *arguments: Any) -> None:
        """`arguments` are its tensors and then its scalars. `dtype` is that of the rows it makes."""
        raise NotImplementedError


class SpanProducer(Producer):
    """It needs nothing of a row but the span that it makes, so a kernel may start several rows' loads at once."""

    def load(self, lane: Lane, *arguments: Any) -> Any:
        raise NotImplementedError

    def compute(self, loaded: Any, dtype: Any) -> Sequence[cute.Tensor]:
        raise NotImplementedError

    def produce(self, lane: Lane, emit: Emit, dtype: Any, *arguments: Any) -> None:
        emit(lane, self.compute(self.load(lane, *arguments), dtype))


class Encoder(Stage):
    # How many neighbouring values one thread must hold, or None for any number.
    chunk: ClassVar[int | None] = None
    # Whether it must see a whole row before it stores any of it. One block then takes that row.
    reduces: ClassVar[bool] = False

    def row_multiple(self) -> int:
        """Rows are padded to a multiple of this, and `pad` is called for the extra ones too."""
        return 1

    def interleaves_rows(self) -> bool:
        """Whether the scales of neighbouring rows lie side by side."""
        return False

    def gains_from_registers(self) -> bool:
        """Behind a norm, as measured."""
        return self.chunk is not None

    def pad(self, lane: Lane, *arguments: Any) -> None:
        pass

    def emitter(self, architecture: Architecture, *arguments: Any) -> Emit:
        raise NotImplementedError

    def consume(self, lane: Lane, produce: Produce, architecture: Architecture, *arguments: Any) -> None:
        produce(self.emitter(architecture, *arguments))
