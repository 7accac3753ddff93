"""DTensor's rules. It picks the cheapest of an op's splits for each mesh dimension, or gathers the inputs."""

from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy
from torch.distributed.tensor.placement_types import _StridedShard

from torch_blockops.interop.splits import SUM, Arguments, Split, splits
from torch_blockops.ops.registry import OPS


def _placements(call: Arguments, split: Split) -> Iterator[list[Any]]:
    """Yield the placements of the outputs and then the inputs, on one mesh dimension."""
    # Flattening `[B, S]` with S sharded gives a strided shard, which will do wherever rows are independent.
    strided = [
        placement.split_factor
        for name, dim in split.inputs.items()
        for placement in call[name].placements
        if isinstance(placement, _StridedShard) and placement.dim == dim and not split.units
    ]
    for factor in (None, *strided[:1]):
        yield [_placement(cut, factor) for cut in (*split.outputs, *map(split.inputs.get, call.tensors))]


def _placement(cut: int | str | None, split_factor: Any) -> Placement:
    if not isinstance(cut, int):
        return Partial() if cut == SUM else Replicate()
    return Shard(cut) if split_factor is None else _StridedShard(cut, split_factor=split_factor)


def _is_sound(call: Arguments, cuts: list[Split], input_specs: Any) -> bool:
    specs = dict(zip(call.tensors, input_specs, strict=True))
    for split in cuts:
        name, dim = next(iter(split.inputs.items()))
        pieces = specs[name].num_shards_map[dim]
        if pieces > 1 and not split.allows(pieces):
            return False
    # DTensor would redistribute into a copy, and the op would change that.
    return all(specs[name] == call[name] for name in call.mutated)


def _strategy(schema: OpSchema) -> OpStrategy:
    args = [each.strategies[0].output_spec if isinstance(each, OpStrategy) else each for each in schema.args_schema]
    call = Arguments(schema.op, args, schema.kwargs_schema)
    cuts = splits(call)
    whole = Split({}, (None,) * call.output_count)
    choices = [placements for split in (whole, *cuts) for placements in _placements(call, split)]
    every = expand_to_full_mesh_op_strategy(schema.get_mesh_from_args(), schema, choices, input_index=call.output_count)
    sound = [each for each in every.strategies if _is_sound(call, cuts, each.input_specs)]
    if not sound:
        came = " and ".join(f"{name} placed as {call[name].placements}" for name in call.mutated)
        raise ValueError(
            f"blockops.{call.name} cannot work in place on {came}; call {call.name.removesuffix('_inplace')}"
        )
    return OpStrategy(sound)


# `register_sharding` leaves strings, bools and dtypes out of DTensor's cache key, so that one scale layout would get
# the placements and shapes of another.
for _op in OPS:
    _keywords = [each.name for each in _op._schema.arguments if each.kwarg_only]
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(_op, _strategy, RuntimeSchemaInfo(0, _keywords))
