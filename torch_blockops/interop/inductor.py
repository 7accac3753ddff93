"""Tells Inductor to call the ops as they are, which it would otherwise work out when it first meets each one.

PyTorch 2.11 then prints the op's whole ancestry into a string, in time that doubles with every layer before it.
"""

from torch_blockops._compat import constrain_to_fake_tensors, make_fallback
from torch_blockops.ops.registry import DEFINITIONS

for _definition in DEFINITIONS:
    make_fallback(_definition.op, layout_constraint=constrain_to_fake_tensors)
