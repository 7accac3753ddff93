"""Ways to stretch RoPE over a longer context. Each keeps the fast pairs, slows the slow ones, and blends between.

The fields are named as in a Hugging Face configuration.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_blockops.ops import checks


@dataclass(frozen=True, kw_only=True)
class Scaling:
    factor: float
    original_max_position_embeddings: int

    def __post_init__(self) -> None:
        self._require("factor", 1 <= self.factor < math.inf, "finite and at least 1")
        self._require("original_max_position_embeddings", self.original_max_position_embeddings > 0, "above 0")

    def _require(self, name: str, holds: bool, needed: str) -> None:
        if not holds:
            raise checks.bad_value(f"nn.{type(self).__name__}", name, getattr(self, name), needed)

    def _stretch(self, inv_freq: Tensor, base: float) -> Tensor:
        return torch.lerp(inv_freq, inv_freq / self.factor, self._slowed_share(inv_freq, base))

    def _slowed_share(self, inv_freq: Tensor, base: float) -> Tensor:
        raise NotImplementedError

    def _magnitude(self) -> float:
        return 1.0


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling(Scaling):
    """Llama 3.1's scaling.

    A pair that turns fewer than `low_freq_factor` times over the original context is slowed by `factor`, and one that
    turns more than `high_freq_factor` times is kept.
    """

    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        low, high = self.low_freq_factor, self.high_freq_factor
        self._require("low_freq_factor", low > 0, "above 0")
        self._require("high_freq_factor", low <= high < math.inf, f"finite and at least low_freq_factor, {low}")

    def _slowed_share(self, inv_freq: Tensor, base: float) -> Tensor:
        turns = inv_freq * (self.original_max_position_embeddings / math.tau)
        return 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)


@dataclass(frozen=True, kw_only=True)
class YarnScaling(Scaling):
    """YaRN.

    A pair that turns fewer than `beta_slow` times over the original context is slowed by `factor`, and one that turns
    more than `beta_fast` times is kept. `truncate` moves those two limits outward to whole pairs.
    `attention_factor` multiplies cos and sin, and is `1 + 0.1 ln(factor)` by default.
    """

    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        slow, fast = self.beta_slow, self.beta_fast
        self._require("beta_slow", slow > 0, "above 0")
        self._require("beta_fast", slow <= fast < math.inf, f"finite and at least beta_slow, {slow}")
        self._require("attention_factor", 0 < self._magnitude() < math.inf, "finite and above 0")

    def _slowed_share(self, inv_freq: Tensor, base: float) -> Tensor:
        # The paper blends by the number of turns. Trained models blend by the pair's index, within these bounds.
        pairs = inv_freq.shape[0]
        first, last = (
            pairs * math.log(self.original_max_position_embeddings / (math.tau * turns)) / math.log(base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        index = torch.arange(pairs, dtype=inv_freq.dtype, device=inv_freq.device)
        return _ramp(index, max(first, 0), min(last, 2 * pairs - 1))

    def _magnitude(self) -> float:
        return 1 + 0.1 * math.log(self.factor) if self.attention_factor is None else self.attention_factor


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    """Rises from 0 to 1. With `start == end` it is a step."""
    return ((x - start) / max(end - start, 1e-9)).clamp(0, 1)
