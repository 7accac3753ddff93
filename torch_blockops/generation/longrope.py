"""LongRoPE turns by one set of frequencies until a position reaches a limit, and then by another for the whole batch.

A call whose steps all lie on one side of that limit can look its angles up in a table.
"""

import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from torch_blockops.generation.refusal import RefusedError
from torch_blockops.tracing import code
from torch_blockops.tracing.tracer import stock_class

# The first chooses the frequencies by the positions' values, which a fake tensor does not have.
_DECORATORS = "transformers.modeling_rope_utils", "torch.utils._contextlib"


def is_used_by(module: Module) -> bool:
    return vars(module).get("rope_type") == "longrope"


def with_fixed_frequencies(rotary: Module) -> Callable[..., Any]:
    return types.MethodType(code.undecorated(stock_class(rotary).forward, _DECORATORS), rotary)


def check_steps(rotary: Module, first_positions: Tensor, steps: float) -> None:
    if is_used_by(rotary) and 0 < _limit(rotary) - int(first_positions.max()) < steps:
        raise RefusedError("LongRoPE changes at original_max_position_embeddings, which this call may reach")


def on_the_side_of(first_positions: Tensor, rotary: Module, positions: Tensor) -> Tensor:
    """The positions for a table. Its spare rows must not bring in the other frequencies."""
    is_short = is_used_by(rotary) and int(first_positions.max()) < _limit(rotary)
    return positions.clamp(max=_limit(rotary) - 1) if is_short else positions


def _limit(rotary: Any) -> int:
    return rotary.config.rope_parameters["original_max_position_embeddings"]
