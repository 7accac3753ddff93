"""Quantizes a checkpoint into a new folder, a shard at a time."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from torch_blockops.checkpoints.folder import companion_files, find_folder, read_json, write_json
from torch_blockops.checkpoints.schemes import find_scheme
from torch_blockops.checkpoints.shards import Shards, ShardWriter
from torch_blockops.checkpoints.skeleton import build_skeleton, stored_names
from torch_blockops.models.layer_choice import chosen_layers, layers_left
from torch_blockops.models.quantize import has_partial_blocks
from torch_blockops.models.recipes import Recipe, check_weight, recipe_for
from torch_blockops.reference.fp8 import BLOCK

# The CPU's quantizers make many fp32 copies of what they are given, so they get this many values at a time.
_SLAB_VALUES = 1 << 21


@dataclass(frozen=True)
class Conversion:
    bytes_before: int
    bytes_after: int
    # For each quantized layer, the norm of its weight's error over that of its weight.
    errors: dict[str, float]
    # The layers whose width does not fit the format, with that width.
    unfit: dict[str, int]
    has_partial_blocks: bool


def convert(
    source: str, out: Path, format: str, skip: list[str], scale_rule: str | None, device: torch.device
) -> Conversion:
    kind = recipe_for(format, scale_rule)
    _refuse_existing(out)
    folder = find_folder(source)
    if find_scheme(folder):
        raise ValueError(f"{source} is already quantized")
    skeleton, shards = build_skeleton(folder), Shards(folder)
    wanted = chosen_layers(skeleton, skip)
    chosen = {name: layer for name, layer in wanted.items() if layer.in_features % kind.width_multiple == 0}
    if not chosen:
        raise ValueError(f"{source} has no torch.nn.Linear that {format} fits and that is not skipped")
    keys = _weight_keys(skeleton, shards, chosen)
    recipe = kind(chosen, lambda name: shards.read(keys[name]), scale_rule)
    config = read_json(folder / "config.json") | {"quantization_config": kind.config(_left(skeleton, shards, keys))}
    with _appearing_whole(out) as partial:
        for path in companion_files(folder):
            (copy := partial / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        write_json(partial / "config.json", config)
        errors = _write_shards(shards, partial, recipe, {key: name for name, key in keys.items()}, device)
    return Conversion(
        bytes_before=sum(path.stat().st_size for path in shards.keys),
        bytes_after=sum(path.stat().st_size for path in out.glob("*.safetensors")),
        errors=errors,
        unfit={name: layer.in_features for name, layer in wanted.items() if name not in chosen},
        has_partial_blocks=has_partial_blocks(kind, chosen.values()),
    )


def _weight_keys(skeleton: Any, shards: Shards, chosen: dict[str, torch.nn.Linear]) -> dict[str, str]:
    stored = stored_names(skeleton, shards)
    keys = {name: f"{stored.get(name, name)}.weight" for name in chosen}
    for name, key in keys.items():
        if key not in shards:
            raise ValueError(f"{shards.folder} has no tensor {key}")
        if shards.holds_codes(key):
            raise ValueError(f"{shards.describe(key)} is already quantized")
        if (came := list(shards.shapes[key])) != (needed := list(chosen[name].weight.shape)):
            raise ValueError(f"{shards.describe(key)} has shape {came}, but must have {needed}")
    return keys


def _left(skeleton: Any, shards: Shards, keys: dict[str, str]) -> list[str]:
    """Name what stays unquantized as `transformers` does, and as the files do, by which servers go."""
    matrices = {key for key, shape in shards.shapes.items() if len(shape) == 2 and key.endswith(".weight")}
    stored = {key.removesuffix(".weight") for key in matrices - set(keys.values())}
    return layers_left(skeleton, keys) + sorted(stored - dict(skeleton.named_modules()).keys())


def _write_shards(
    shards: Shards, folder: Path, recipe: Recipe, layer_names: dict[str, str], device: torch.device
) -> dict[str, float]:
    writer, errors = ShardWriter(folder, len(shards.keys)), {}
    with tqdm(total=len(shards.shapes), desc="Quantizing", unit="tensor", leave=False, disable=None) as progress:
        for keys in shards.keys.values():
            tensors = {}
            for key in keys:
                if (name := layer_names.get(key)) is None:
                    tensors[key] = shards.read(key)
                else:
                    check_weight(shards.describe(key), weight := shards.read(key))
                    state, errors[name] = _quantized(recipe, name, weight, device)
                    tensors |= {key.removesuffix("weight") + suffix: tensor for suffix, tensor in state.items()}
                progress.update()
            writer.write(tensors)
    return errors


def _quantized(recipe: Recipe, name: str, weight: Tensor, device: torch.device) -> tuple[dict[str, Tensor], float]:
    """Return the layer's tensors, on the CPU, and its relative error."""
    states, squared_error, squared_norm = [], 0.0, 0.0
    for slab in weight.split(max(_SLAB_VALUES // weight.shape[1] // BLOCK, 1) * BLOCK):
        linear = torch.nn.Linear(slab.shape[1], slab.shape[0], bias=False, device="meta")
        linear.weight = torch.nn.Parameter(slab.to(device), requires_grad=False)
        layer, exact = recipe.quantized(name, linear), linear.weight.double()
        squared_error += (layer._decoded_weight(torch.float32) - exact).square_().sum().item()
        squared_norm += exact.square_().sum().item()
        states.append(layer.cpu().state_dict())
    state = {
        suffix: torch.cat([each[suffix] for each in states]) if tensor.ndim == 2 else tensor
        for suffix, tensor in states[0].items()
    }
    return state, (squared_error / squared_norm) ** 0.5 if squared_norm else 0.0


def _refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise FileExistsError(f"{out} already exists")


@contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    """Yield a folder that becomes `out` if the block ends well, and is removed if it does not."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".blockops-", dir=out.parent) as scratch:
        # The scratch folder itself is private to its owner, which `out` should not be.
        (partial := Path(scratch, "partial")).mkdir()
        yield partial
        _refuse_existing(out)
        partial.rename(out)
