"""The ways to cut a call into independent smaller calls. DTensor shards along them, and vmap joins along them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._library.utils import fill_defaults

# Stands for a dimension where an output is the sum of the pieces' outputs.
SUM = "sum"

_BLOCKS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8": 128}
# Pairs of a count and a unit.
_Units = tuple[tuple[int, int], ...]


class Split(NamedTuple):
    """`inputs` and `outputs` give the dimension to cut. Any other tensor is whole, and the same, in every piece.

    Pieces may have any sizes, unless there are `units`: then each needs an equal share of every count, in whole units.
    """

    inputs: dict[str, int]
    outputs: tuple[int | str | None, ...]
    units: _Units = ()

    def allows(self, pieces: int) -> bool:
        return all(count % (unit * pieces) == 0 for count, unit in self.units)


class Arguments(dict[str, Any]):
    """All of a call's arguments, by name. Of a tensor, only the shape is read here."""

    def __init__(self, op: torch._ops.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.name, declared = op, op._opname, op._schema.arguments
        args, kwargs = fill_defaults(op._schema, args, kwargs)
        self._positional = [each.name for each in declared[: len(args)]]
        super().__init__(zip(self._positional, args, strict=True), **kwargs)
        self.tensors = [each.name for each in declared if "Tensor" in str(each.type) and self[each.name] is not None]
        self.mutated = [each.name for each in declared if each.is_write]
        self.shape: Sequence[int] = args[0].shape
        self.output_count = len(op._schema.returns)
        # The tensors that every row of a row op reads.
        self.shared_by_rows = (
            self.tensors[1:] if self.name == "nvfp4_linear" else ["weight", "weight_scales", "global_scale"]
        )

    def replaced(self, changes: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return `args` and `kwargs`, with these changes."""
        kwargs = self | changes
        return [kwargs.pop(name) for name in self._positional], kwargs

    def row_tensors(self, dim: int) -> dict[str, int]:
        return {name: dim for name in self.tensors if name not in self.shared_by_rows}


def _floats(call: Arguments) -> Iterator[Split]:
    rank = len(call.shape)
    for dim in range(rank):
        if "gate" in call.tensors or dim != call.get("dim", -1) % rank:
            outputs: tuple[int | str | None, ...] = (dim,) * call.output_count
            if call.name == "_rms_norm_backward":
                outputs = dim, SUM if sums_over_rows(call) else None
            yield Split(call.row_tensors(dim), outputs)


def sums_over_rows(call: Arguments) -> bool:
    return call.get("weight_needs_grad", False) and call["weight"] is not None


def _cut_scales(call: Arguments, shape: Sequence[int], dim: int) -> tuple[int, _Units] | None:
    """The dimension to cut in the scales of values of this shape, and the units that keep blocks and tiles whole."""
    layout, packed = call["scale_layout"], call.get("scale_format") == "ue8m0"
    square = call.get("block") == "128x128"
    flat = layout != "row" and (packed or not square)
    if dim == len(shape) - 1:
        block = next(size for format, size in _BLOCKS.items() if f"_{format}" in call.name)
        units = ((shape[dim], 4 * block if packed else block),)
        return None if layout == "swizzled" else (1 if flat else dim, units)
    units_of_rows: _Units = ((shape[dim], 128),) if square and dim == len(shape) - 2 else ()
    if not flat:
        return dim, units_of_rows
    # These scales have one dimension for all the rows, so a piece's rows must be consecutive.
    if math.prod(shape[:dim]) != 1:
        return None
    if len(shape) > 2:
        units_of_rows += ((shape[dim], 1),)
    return 0, units_of_rows + (((math.prod(shape[:-1]), 128),) if layout == "swizzled" else ())


def _quantizer(call: Arguments) -> Iterator[Split]:
    rank = len(call.shape)
    transposes = {"transposed": (True,), "dual": (False, True)}.get(call.name.rsplit("_")[-1], (False,))
    for dim in range(rank - ("norm" in call.name)):
        outputs: list[int] = []
        units: _Units = ()
        for transposed in transposes:
            order = [*range(rank - 2), rank - 1, rank - 2] if transposed else list(range(rank))
            if (cut := _cut_scales(call, [call.shape[each] for each in order], order[dim])) is None:
                break
            outputs += order[dim], cut[0]
            units += cut[1]
        else:
            yield Split(call.row_tensors(dim), (*outputs, dim)[: call.output_count], units)


def _decoder(call: Arguments) -> Iterator[Split]:
    shape = *call.shape[:-1], call.shape[-1] * (2 if call.name.endswith("fp4") else 1)
    for dim in range(len(shape)):
        if cut := _cut_scales(call, shape, dim):
            yield Split({"data": dim, "scales": cut[0]}, (dim,), cut[1])


def _fp8_linear(call: Arguments) -> Iterator[Split]:
    last = len(call.shape) - 1
    if call["x_scales"].ndim == len(call.shape):
        yield from (Split(call.row_tensors(dim), (dim,)) for dim in range(last))
    yield Split({"weight": 0, "weight_scales": 0}, (last,), ((call["weight"].shape[0], 128),))


def _nvfp4_linear(call: Arguments) -> Iterator[Split]:
    last = len(call.shape) - 1
    yield from (Split({"x": dim}, (dim,)) for dim in range(last))
    yield Split({name: 0 for name in ("data", "scales", "bias") if name in call.tensors}, (last,))
    if "bias" not in call.tensors:
        yield Split({"x": last, "data": 1, "scales": 1}, (SUM,), ((call.shape[-1], _BLOCKS["nvfp4"]),))


def _pool(call: Arguments) -> Iterator[Split]:
    return (Split({"x": dim}, (dim,)) for dim in (0, 1))


def _rope(call: Arguments) -> Iterator[Split]:
    def split(sides: str, dim: int, by_token: dict[str, int], units: _Units = ()) -> Split:
        heads = {name: dim for name in call.tensors if name.removeprefix("grad_") in tuple(sides)}
        # Only the backward of qk_norm_rope has the last two outputs.
        outputs = [cut if side in sides else None for cut in (dim, SUM) for side in "qk"]
        return Split(heads | by_token, tuple(outputs[: call.output_count]), units)

    # With fewer key heads than ranks, the keys stay whole.
    yield from (split(sides, 1, {}) for sides in ("qk", "q", "k"))

    sources = ("positions",) if "positions" in call.tensors else ("cos", "sin")
    tokens = call["positions"].shape if "positions" in call.tensors else call["cos"].shape[:-1]
    if len(call.shape) == 3:
        yield split("qk", 0, dict.fromkeys(sources, 0))
        return
    batch, _, length, _ = call.shape
    if len(tokens) == 1 and tokens[0] != length:
        yield split("qk", 0, {"positions": 0}, ((batch, 1),))
        return
    yield split("qk", 0, dict.fromkeys(sources, 0) if len(tokens) == 2 and tokens[0] == batch else {})
    yield split("qk", 2, dict.fromkeys(sources, len(tokens) - 1))


_Rule = Callable[[Arguments], Iterator[Split]]
_PRODUCERS = "rms_norm", "fused_add_rms_norm", "swiglu"
# These take any number of leading dimensions.
ROW_RULES: dict[str, _Rule] = {
    **dict.fromkeys((*_PRODUCERS, "fused_add_rms_norm_inplace", "_rms_norm_backward"), _floats),
    **dict.fromkeys(("_swiglu_backward", "geglu", "_geglu_backward"), _floats),
    **dict.fromkeys(("lp_normalize", "_lp_normalize_backward", "l2_normalize_faithful"), _floats),
    **{f"{producer}_{format}": _quantizer for producer in ("quantize", *_PRODUCERS) for format in _BLOCKS},
    **dict.fromkeys(("quantize_fp8_transposed", "quantize_fp8_dual"), _quantizer),
    **{f"dequantize_{format}": _decoder for format in _BLOCKS},
    "fp8_linear": _fp8_linear,
    "nvfp4_linear": _nvfp4_linear,
}
_RULES: dict[str, _Rule] = {
    **ROW_RULES,
    **{f"global_{kind}_pool": _pool for kind in ("avg", "max", "lp")},
    **{form.format(rope): _rope for rope in ("apply_rope", "apply_rope_table") for form in ("{}", "{}_inplace")},
    **{f"_{rope}_backward": _rope for rope in ("apply_rope", "apply_rope_table", "qk_norm_rope")},
    "qk_norm_rope": _rope,
}


def splits(call: Arguments) -> list[Split]:
    """The arguments must have passed the op's checks. An op without a rule is never cut, which is always right."""
    return list(_RULES[call.name](call)) if call.name in _RULES else []
