"""One of our producers, whose rows only one of our quantizers reads."""

from typing import Any

import torch
from torch.fx import Node

from torch_blockops.compiler.edit import Edit, attempt, require
from torch_blockops.compiler.operations import Operation, operation
from torch_blockops.compiler.program import Program, by_output
from torch_blockops.compiler.quantizers import quantizers

_PRODUCERS = [f"blockops.{name}" for name in ("rms_norm", "fused_add_rms_norm", "swiglu")]


def apply(program: Program) -> None:
    for node, quantizer in quantizers(program):
        source, found = quantizer.input, operation(quantizer.input)
        if found and found.name == "getitem" and found.arguments["1"] == 0:
            source, found = found.input, operation(found.input)
            # Of any other producer, that would be the first row.
            found = found if found and found.name == "blockops.fused_add_rms_norm" else None
        if found and found.name in _PRODUCERS:
            attempt(program, _rewrite, node, quantizer, source, found)


def _rewrite(edit: Edit, node: Node, quantizer: Operation, source: Node, producer: Operation) -> None:
    options: dict[str, Any] = dict(quantizer.arguments)
    rows = options.pop("x")
    require(options.pop("block", "1x128") == "1x128", "its blocks span rows")
    if "eps" in options:
        options["amax_eps"] = options.pop("eps")
    name = producer.name.removeprefix("blockops.") + quantizer.name.removeprefix("blockops.quantize")
    arguments, schema = producer.arguments | options, getattr(torch.ops.blockops, name).default._schema
    positional = [arguments.pop(each.name) for each in schema.arguments if not each.kwarg_only]
    data, scales, *side_outputs = edit.op(name, *positional, **arguments)

    outputs = by_output(node, (data, scales))
    if side_outputs:
        outputs |= {old: new for old, new in by_output(source, (None, *side_outputs)).items() if new}
    edit.replace(outputs, [node, rows, source])
