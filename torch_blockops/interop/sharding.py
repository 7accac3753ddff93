"""DTensor's rules. It picks the cheapest of an op's splits for each mesh dimension, or gathers the inputs."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from torch_blockops._compat import (
    OpSchema,
    OpStrategy,
    RuntimeSchemaInfo,
    StridedShard,
    TupleStrategy,
    expand_to_full_mesh_op_strategy,
    register_op_strategy,
)
from torch_blockops.ops.parallelism import SUM, Arguments, Split
from torch_blockops.ops.registry import DEFINITIONS, Definition


def _placements(call: Arguments, split: Split) -> Iterator[list[Any]]:
    """Yield the placements of the outputs and then the inputs, on one mesh dimension."""
    # Flattening `[B, S]` with S sharded gives a strided shard, which will do wherever rows are independent.
    strided = [
        placement.split_factor
        for name, dim in split.inputs.items()
        for placement in call[name].placements
        if isinstance(placement, StridedShard) and placement.dim == dim and not split.units
    ]
    for factor in (None, *strided[:1]):
        yield [_placement(cut, factor) for cut in (*split.outputs, *map(split.inputs.get, call.tensors))]


def _placement(cut: int | str | None, split_factor: Any) -> Placement:
    if not isinstance(cut, int):
        return Partial() if cut == SUM else Replicate()
    return Shard(cut) if split_factor is None else StridedShard(cut, split_factor=split_factor)


def _is_sound(call: Arguments, cuts: list[Split], input_specs: Any) -> bool:
    specs = dict(zip(call.tensors, input_specs, strict=True))
    for split in cuts:
        name, dim = next(iter(split.inputs.items()))
        pieces = specs[name].num_shards_map[dim]
        if pieces > 1 and not split.allows(pieces):
            return False
    # DTensor would redistribute into a copy, and the op would change that.
    return all(specs[name] == call[name] for name in call.mutated)


def _specs(argument: Any) -> Any:
    if isinstance(argument, TupleStrategy):
        return [*map(_specs, argument.children)]
    return argument.strategies[0].output_spec if isinstance(argument, OpStrategy) else argument


def _strategy(definition: Definition, schema: OpSchema) -> OpStrategy:
    call = Arguments(definition.signature, [*map(_specs, schema.args_schema)], schema.kwargs_schema)
    cuts = list(definition.parallelism.splits(call))
    whole = Split({}, (None,) * call.output_count)
    choices = [placements for split in (whole, *cuts) for placements in _placements(call, split)]
    every = expand_to_full_mesh_op_strategy(schema.get_mesh_from_args(), schema, choices, input_index=call.output_count)
    sound = [each for each in every.strategies if _is_sound(call, cuts, each.input_specs)]
    if not sound:
        came = " and ".join(f"{name} placed as {call[name].placements}" for name in call.mutated)
        advice = f"; call {definition.out_of_place}" if definition.out_of_place else ""
        raise ValueError(f"blockops.{definition.name} cannot work in place on {came}{advice}")
    return OpStrategy(sound)


# `register_sharding` leaves strings, bools and dtypes out of DTensor's cache key, so that one scale layout would get
# the placements and shapes of another.
for _definition in DEFINITIONS:
    _keywords = [each.name for each in _definition.signature.schema.arguments if each.kwarg_only]
    _info = RuntimeSchemaInfo(0, _keywords, needs_pytree=bool(_definition.signature.tensor_lists))
    register_op_strategy(_definition.op, functools.partial(_strategy, _definition), _info)
