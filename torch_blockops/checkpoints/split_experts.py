"""Llama 4's plain experts, which a compressed-tensors checkpoint holds as three linear layers each."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from torch_blockops.quantization.experts import is_llama4_experts

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_APART = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def modules_in(model: torch.nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if is_llama4_experts(module)]


def split(key: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return copies on the CPU of each expert's weights, or any other tensor as it came."""
    if not (match := _STACKED.fullmatch(key)):
        return {key: tensor}
    parts = match[2].removesuffix("_proj").split("_")
    return {
        f"{match[1]}.{index}.{part}_proj.weight": weight.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for index, expert in enumerate(tensor)
        for part, weight in zip(parts, expert.t().chunk(len(parts)), strict=True)
    }


def stack(state: dict[str, Tensor]) -> None:
    """Undo `split`, in place. A missing tensor raises `KeyError`."""
    counts: dict[str, int] = defaultdict(int)
    for match in filter(None, map(_APART.fullmatch, state)):
        counts[match[1]] = max(counts[match[1]], int(match[2]) + 1)
    for owner, count in counts.items():
        for parts in (("gate", "up"), ("down",)):
            keys = [[f"{owner}.{index}.{part}_proj.weight" for part in parts] for index in range(count)]
            # Indexing reads a tensor that is still in its file.
            experts = [[state.pop(key)[...] for key in each] for each in keys]
            state[f"{owner}.{'_'.join(parts)}_proj"] = torch.stack([torch.cat(each).t() for each in experts])
