"""How an op says which parts of a call are independent. DTensor shards along them, and vmap joins along them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch_blockops.ops.signature import Signature

# Stands for a dimension where an output is the sum of the pieces' outputs.
SUM = "sum"

# Pairs of a count and a unit.
Units = tuple[tuple[int, int], ...]


class Split(NamedTuple):
    """`inputs` and `outputs` give the dimension to cut. Any other tensor is whole, and the same, in every piece.

    Pieces may have any sizes, unless there are `units`: then each needs an equal share of every count, in whole units.
    """

    inputs: dict[str, int]
    outputs: tuple[int | str | None, ...]
    units: Units = ()

    def allows(self, pieces: int) -> bool:
        return all(count % (unit * pieces) == 0 for count, unit in self.units)


class Stack(NamedTuple):
    """A batch of calls is one call, if these `inputs` gain a first dimension and the other arguments take `changes`.

    `outputs` holds 0 for an output that gains the dimension too, and None for one that does not.
    """

    inputs: Collection[str]
    outputs: tuple[int | None, ...]
    changes: Mapping[str, Any] = {}


class Arguments(dict[str, Any]):
    """All of a call's arguments, by name. The tensors of a list are there too, as `weights[0]` and so on.

    They have passed the op's checks. Of a tensor, only `shape` and `ndim` may be read.
    """

    def __init__(self, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        args, kwargs = signature.with_defaults(args, kwargs)
        declared = signature.schema.arguments
        self._positional, self._keywords = [each.name for each in declared[: len(args)]], list(kwargs)
        super().__init__(zip(self._positional, args, strict=True), **kwargs)
        self.elements: dict[str, list[str]] = {}
        self.tensors: list[str] = []
        for place, name in enumerate(self._positional):
            if place in signature.tensor_lists:
                self.elements[name] = [f"{name}[{at}]" for at in range(len(args[place]))]
                self.update(zip(self.elements[name], args[place], strict=True))
                self.tensors += self.elements[name]
            elif "Tensor" in str(declared[place].type) and args[place] is not None:
                self.tensors.append(name)
        self.mutated = [declared[place].name for place in signature.mutated]
        self.output_count = len(signature.schema.returns)

    @property
    def shape(self) -> Sequence[int]:
        """That of the first argument."""
        return self[self._positional[0]].shape

    def along(self, dim: int, *names: str) -> dict[str, int]:
        """Map those of the tensors that were given, and all those of a list, to `dim`."""
        return {each: dim for name in names for each in self.elements.get(name, [name]) if each in self.tensors}

    def replaced(self, changes: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return `args` and `kwargs`, with these changes."""
        values = {**self, **changes}
        values |= {name: [values[each] for each in elements] for name, elements in self.elements.items()}
        return [values[name] for name in self._positional], {name: values[name] for name in self._keywords}


class Parallelism:
    """This base never cuts or joins a call, which is always right: DTensor gathers the inputs, and vmap loops."""

    def splits(self, call: Arguments) -> Iterable[Split]:
        return ()

    def stack(self, call: Arguments) -> Stack | None:
        return None


class Rows(Parallelism):
    """The named tensors and all outputs share any number of leading dimensions, along which rows are independent."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def free_dims(self, call: Arguments) -> Iterable[int]:
        return range(len(call.shape) - 1)

    def splits(self, call: Arguments) -> Iterator[Split]:
        for dim in self.free_dims(call):
            yield Split(call.along(dim, *self.names), (dim,) * call.output_count)

    def stack(self, call: Arguments) -> Stack | None:
        return Stack(call.along(0, *self.names), (0,) * call.output_count)


class Elements(Rows):
    """The last dimension is free too."""

    def free_dims(self, call: Arguments) -> Iterable[int]:
        return range(len(call.shape))
