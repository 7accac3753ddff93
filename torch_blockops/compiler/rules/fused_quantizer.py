"""One of our producers, whose rows only one of our quantizers reads."""

from typing import Any

import torch
from torch.fx import Node

from torch_blockops._compat import schema_of
from torch_blockops.compiler.edit import Edit, attempt, require
from torch_blockops.compiler.operations import RESHAPES, Operation, equal, input_of, operation, value
from torch_blockops.compiler.program import Program, by_output
from torch_blockops.compiler.quantizers import quantizers
from torch_blockops.ops.quantizers import FUSED_PRODUCERS

_ROWS = {name for producer in FUSED_PRODUCERS for name in producer.parallelism.names}
_PRODUCERS = [f"blockops.{producer.name}" for producer in FUSED_PRODUCERS]


def apply(program: Program) -> None:
    for node, quantizer in quantizers(program):
        steps = [quantizer.input]
        if rows := _flattened_from(steps[0]):
            steps.append(rows)
        found = operation(steps[-1])
        if found and found.name == "getitem" and found.arguments["1"] == 0:
            steps.append(found.input)
            found = operation(found.input)
            # Of any other producer, that would be the first row.
            found = found if found and found.name == "blockops.fused_add_rms_norm" else None
        if found and found.name in _PRODUCERS:
            attempt(program, _rewrite, node, quantizer, steps, found)


def _flattened_from(node: Node) -> Node | None:
    """`[..., D]` as a matrix `[rows, D]`."""
    source = input_of(node, RESHAPES)
    before, after = value(source), value(node)
    is_flattened = source and before.ndim > 1 and equal(before.shape[-1:], after.shape[1:])
    return source if is_flattened and before.dtype is after.dtype else None


def _rewrite(edit: Edit, node: Node, quantizer: Operation, steps: list[Node], producer: Operation) -> None:
    options: dict[str, Any] = dict(quantizer.arguments)
    flattens = _flattened_from(options.pop("x"))
    require(options.get("block") != "128x128", "its blocks span rows")
    if "eps" in options:
        options["amax_eps"] = options.pop("eps")
    arguments = producer.arguments | options
    if flattens:
        arguments |= {name: edit.call(torch.flatten, arguments[name], 0, -2) for name in arguments if name in _ROWS}
    name = producer.name.removeprefix("blockops.") + quantizer.name.removeprefix("blockops.quantize")
    schema = schema_of(getattr(torch.ops.blockops, name).default)
    positional = [arguments.pop(each.name) for each in schema.arguments if not each.kwarg_only]
    data, scales, *side_outputs = edit.op(name, *positional, **arguments)

    outputs = by_output(node, (data, scales))
    for h in side_outputs:
        shaped = edit.call(torch.ops.aten.view_as.default, h, producer.input) if flattens else h
        outputs |= {old: new for old, new in by_output(steps[-1], (None, shaped)).items() if new}
    edit.replace(outputs, [node, *steps])
