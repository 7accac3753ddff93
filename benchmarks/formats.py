"""The quantized formats in plain PyTorch, for matrices of whole blocks. Like the formulas, they stand alone."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Quantized = tuple[Tensor, Tensor]


class Format(ABC):
    @property
    @abstractmethod
    def name(self) -> str:
        """How our ops' names end."""

    @property
    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The keywords that ask our ops for this form."""

    @abstractmethod
    def encode(self, x: Tensor, *global_scale: Tensor) -> Quantized: ...

    @abstractmethod
    def decode(self, data: Tensor, scales: Tensor, *global_scale: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class NVFP4(Format):
    swizzled: bool = False

    @property
    def name(self) -> str:
        return "nvfp4"

    @property
    def options(self) -> dict[str, Any]:
        return {"scale_layout": "swizzled" if self.swizzled else "row"}

    def encode(self, x: Tensor, *global_scale: Tensor) -> Quantized:
        blocks = x.float().unflatten(-1, (-1, 16))
        scales = (blocks.abs().amax(-1) / 6 / global_scale[0]).clamp(2**-6, 448).to(torch.float8_e4m3fn)
        data = _to_e2m1(blocks * (1 / global_scale[0] / scales.float())[..., None])
        return data, _swizzle(scales) if self.swizzled else scales

    def decode(self, data: Tensor, scales: Tensor, *global_scale: Tensor) -> Tensor:
        values = _from_e2m1(data, 16)
        if self.swizzled:
            scales = _unswizzle(scales, *values.shape[:2])
        return _scaled(values, scales.float() * global_scale[0])


@dataclass(frozen=True)
class MX(Format):
    """Scales are plain bytes here, since Inductor does little with their own dtype."""

    bits: int
    swizzled: bool = False

    @property
    def name(self) -> str:
        return f"mxfp{self.bits}"

    @property
    def options(self) -> dict[str, Any]:
        return {"scale_layout": "swizzled" if self.swizzled else "row"}

    def encode(self, x: Tensor, *global_scale: Tensor) -> Quantized:
        blocks = x.float().unflatten(-1, (-1, 32))
        exponents = ((blocks.abs().amax(-1).view(torch.int32) >> 23) - (2 if self.bits == 4 else 8)).clamp(min=0)
        scaled = blocks * _power_of_two(254 - exponents)[..., None]
        data = _to_e2m1(scaled) if self.bits == 4 else scaled.clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2)
        scales = exponents.to(torch.uint8)
        return data, _swizzle(scales) if self.swizzled else scales

    def decode(self, data: Tensor, scales: Tensor, *global_scale: Tensor) -> Tensor:
        values = _from_e2m1(data, 32) if self.bits == 4 else data.float().unflatten(-1, (-1, 32))
        scales = scales.view(torch.uint8)
        if self.swizzled:
            scales = _unswizzle(scales, *values.shape[:2])
        return _scaled(values, _power_of_two(scales.int()))


@dataclass(frozen=True)
class FP8(Format):
    block_rows: int = 1
    column: bool = False
    ue8m0: bool = False
    whole_rows: bool = False

    @property
    def name(self) -> str:
        return "fp8"

    @property
    def options(self) -> dict[str, Any]:
        options = {
            "scale_layout": "column" if self.column else "row",
            "scale_format": "ue8m0" if self.ue8m0 else "fp32",
        }
        if self.whole_rows:
            return options | {"block": "row"}
        return options if self.block_rows == 1 else options | {"block": "128x128"}

    def encode(self, x: Tensor, *global_scale: Tensor) -> Quantized:
        blocks = self._blocks(x)
        scales = blocks.abs().amax((1, 3)).clamp(min=1e-12) / 448
        if self.ue8m0:
            exponents = scales.log2().ceil()
            multipliers = torch.exp2(-exponents)
            shifts = 8 * torch.arange(4, dtype=torch.int32, device=x.device)
            scales = ((exponents.int() + 127).unflatten(1, (-1, 4)) << shifts).sum(-1, dtype=torch.int32)
        else:
            multipliers = 1 / scales
        data = (blocks * multipliers[:, None, :, None]).to(torch.float8_e4m3fn).reshape(x.shape).contiguous()
        return data, scales.t().contiguous().t() if self.column else scales.contiguous()

    def decode(self, data: Tensor, scales: Tensor, *global_scale: Tensor) -> Tensor:
        if self.ue8m0:
            scales = _power_of_two(scales.contiguous().view(torch.uint8).int())
        return (self._blocks(data) * scales[:, None, :, None]).reshape(data.shape).bfloat16()

    def _blocks(self, x: Tensor) -> Tensor:
        return x.float().unflatten(1, (1, -1) if self.whole_rows else (-1, 128)).unflatten(0, (-1, self.block_rows))


@dataclass(frozen=True)
class BlockScaled(Format):
    """Data keeps its rows here, so that they can be checked one by one."""

    size: int = 32
    integer: bool = False

    @property
    def name(self) -> str:
        return "block_scaled"

    @property
    def options(self) -> dict[str, Any]:
        return {"block_size": self.size, "encoding": "int" if self.integer else "e2m1"}

    def encode(self, x: Tensor, *global_scale: Tensor) -> Quantized:
        blocks = x.float().unflatten(-1, (-1, self.size))
        scales = (blocks.abs().amax(-1) / 6).clamp(min=1e-12)
        scaled = blocks * (1 / scales)[..., None]
        data = (scaled.round() + 6).to(torch.uint8).flatten(-2) if self.integer else _to_e2m1(scaled)
        return data, scales.flatten()

    def decode(self, data: Tensor, scales: Tensor, *global_scale: Tensor) -> Tensor:
        values = data.float().unflatten(-1, (-1, self.size)) - 6 if self.integer else _from_e2m1(data, self.size)
        return _scaled(values, scales)


def _power_of_two(biased_exponents: Tensor) -> Tensor:
    return (biased_exponents << 23).view(torch.float32)


def _scaled(blocks: Tensor, scales: Tensor) -> Tensor:
    return (blocks * scales.reshape(blocks.shape[0], -1, 1)).flatten(-2).bfloat16()


def _to_e2m1(blocks: Tensor) -> Tensor:
    size = blocks.abs()
    codes = blocks.signbit().to(torch.uint8) << 3
    for passed in (size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5):
        codes = codes + passed
    codes = codes.flatten(-2)
    return codes[:, ::2] | (codes[:, 1::2] << 4)


def _from_e2m1(data: Tensor, block_size: int) -> Tensor:
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=data.device)
    codes = (data[..., None] >> shifts).view(data.shape[0], -1, block_size)
    level = (codes & 7).float()
    size = torch.where(level < 5, level / 2, torch.where(level < 7, level - 2, 6.0))
    return torch.where((codes & 8) != 0, -size, size)


def _swizzle(scales: Tensor) -> Tensor:
    rows, columns = scales.shape
    padded = F.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(-1, 4, 32, padded.shape[1] // 4, 4)
    return tiles.transpose(1, 3).reshape(padded.shape).view(scales.dtype)


def _unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    tiles = scales.reshape(-(-rows // 128), -(-columns // 4), 32, 4, 4)
    return tiles.transpose(1, 3).flatten(3).flatten(0, 2)[:rows, :columns]
