"""The private names of transformers that quantized experts need. Only its models have such experts."""

from typing import Any

from torch import Tensor


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """The family's own activation. Llama 4's experts predate the interface that names it."""
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(gate_up)
    gate, up = gate_up.chunk(2, -1)
    return up * experts.act_fn(gate)
