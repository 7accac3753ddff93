"""The sizes of a layer's weights, and random ones in each format."""

from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.results import LAYER_WEIGHTS

_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
GLOBAL_SCALE = 2.0**-15
_FP8_BLOCK = 128


def _layer(hidden: int, heads: int, mlp: int, kv_heads: int = 8, head: int = 128) -> dict[str, tuple[int, int]]:
    shapes = ((heads + 2 * kv_heads) * head, hidden), (hidden, heads * head), (2 * mlp, hidden), (hidden, mlp)
    return dict(zip(LAYER_WEIGHTS, shapes, strict=True))


# N and K of each product.
MODELS = {
    "llama3-8b": _layer(4096, 32, 14336),
    "llama3-70b": _layer(8192, 64, 28672),
    "qwen3-4b": _layer(2560, 32, 9728),
}


class Weight(NamedTuple):
    format: str
    data: Tensor
    scales: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.data.shape[1] * (2 if self.data.dtype is torch.uint8 else 1)

    def decoded(self, dtype: torch.dtype, global_scale: float = GLOBAL_SCALE) -> Tensor:
        """In plain PyTorch, and a few rows at a time, because many processes share the card's memory."""
        data, scales = self.data, self.scales.float() * (global_scale if self.format == "nvfp4" else 1)
        table = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=data.device)
        scales = scales.repeat_interleave(len(data) // len(scales), 0)
        result = data.new_empty(self.shape, dtype=dtype)
        for codes, factors, out in zip(*(each.split(2048) for each in (data, scales, result)), strict=True):
            is_packed = codes.dtype is torch.uint8
            values = table[torch.stack([codes & 15, codes >> 4], -1).int()] if is_packed else codes.float()
            out.copy_((values.view(*factors.shape, -1) * factors[..., None]).flatten(1))
        return result


def random_weight(format: str, outputs: int, width: int, device: str) -> Weight:
    def from_1_to_4(*shape: int) -> Tensor:
        return 1 + 3 * torch.rand(shape, device=device)

    def integers(low: int, high: int, columns: int) -> Tensor:
        return torch.randint(low, high, (outputs, columns), dtype=torch.uint8, device=device)

    if format == "nvfp4":
        scales = (100 * from_1_to_4(outputs, width // 16)).to(torch.float8_e4m3fn)
        return Weight(format, integers(0, 256, width // 2), scales)
    if format == "mxfp4":
        return Weight(format, integers(0, 256, width // 2), integers(118, 122, width // 32).view(torch.float8_e8m0fnu))
    values = torch.empty(outputs, width, dtype=torch.bfloat16, device=device).normal_(0, 64).clamp_(-448, 448)
    shape = (outputs, 1) if format == "fp8 by channel" else (outputs // _FP8_BLOCK, width // _FP8_BLOCK)
    # Humming holds these in bf16.
    return Weight(format, values.to(torch.float8_e4m3fn), (from_1_to_4(*shape) / 8192).bfloat16().float())
