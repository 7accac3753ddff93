"""Tells Inductor how to call the ops: as they are, and on views at their true offsets."""

from typing import Any

import torch

from torch_blockops._compat import (
    constrain_to_fake_tensors,
    inductor_state,
    lowerings,
    make_fallback,
    register_lowering,
)
from torch_blockops.ops.registry import DEFINITIONS

# Left to work this out, PyTorch 2.11 prints an op's whole ancestry, in time that doubles with every layer before it.
for _definition in DEFINITIONS:
    make_fallback(_definition.op, layout_constraint=constrain_to_fake_tensors)


def _traced_offset(tensor: Any) -> Any:
    """Inductor would take a symbolic offset for 0, so an op that writes to `cache[1]` would write to `cache[0]`."""
    offset = inductor_state.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


if torch.ops.aten.sym_storage_offset.default not in lowerings:
    register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)(_traced_offset)
