"""How a `transformers` module holds its experts' matrices in stacked parameters."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class ExpertForm:
    has_gate: bool
    # Whether an expert's matrix is [K, N], and not [N, K] as a linear layer's.
    is_transposed: bool
    # Whether the gate's outputs alternate with up's, and do not come first.
    is_interleaved: bool

    @classmethod
    def of(cls, experts: Any) -> "ExpertForm":
        # Llama 4's experts have none of these flags.
        return cls(
            getattr(experts, "has_gate", True),
            getattr(experts, "is_transposed", True),
            not getattr(experts, "is_concatenated", True),
        )

    @property
    def parameters(self) -> dict[str, tuple[str, ...]]:
        """Each stacked parameter, with the projections in it."""
        first = {"gate_up_proj": ("gate_proj", "up_proj")} if self.has_gate else {"up_proj": ("up_proj",)}
        return {**first, "down_proj": ("down_proj",)}

    @property
    def projections(self) -> list[str]:
        return [projection for projections in self.parameters.values() for projection in projections]

    def matrices(self, parameter: str, weight: Tensor) -> dict[str, Tensor]:
        """Views of shape [..., N, K], of a parameter or of one expert's slice of it."""
        return self.split(parameter, weight.mT if self.is_transposed else weight)

    def split(self, parameter: str, joined: Tensor) -> dict[str, Tensor]:
        """Divide the rows of a tensor among the parameter's projections."""
        projections = self.parameters[parameter]
        if self.is_interleaved:
            return {name: joined[..., index :: len(projections), :] for index, name in enumerate(projections)}
        return dict(zip(projections, joined.chunk(len(projections), -2), strict=True))

    def join(self, parts: list[Tensor], dim: int) -> Tensor:
        """Undo `split` along a dimension that is counted from the end."""
        return torch.stack(parts, dim).flatten(dim - 1, dim) if self.is_interleaved else torch.cat(parts, dim)
