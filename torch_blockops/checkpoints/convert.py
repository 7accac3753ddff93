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

from torch_blockops.checkpoints import split_experts
from torch_blockops.checkpoints.assembly import adapter_warnings, check_whole
from torch_blockops.checkpoints.companions import companion_files, left_behind
from torch_blockops.checkpoints.description import quantization_config
from torch_blockops.checkpoints.file_names import stored_names
from torch_blockops.checkpoints.files import read_json, write_json
from torch_blockops.checkpoints.layouts import find_layout
from torch_blockops.checkpoints.misreadings import misreadings
from torch_blockops.checkpoints.shards import Shards, ShardWriter
from torch_blockops.checkpoints.skeleton import build_skeleton
from torch_blockops.checkpoints.source import Source
from torch_blockops.quantization import report
from torch_blockops.quantization.formats import FP8, format_named
from torch_blockops.quantization.layer_choice import Choice, choose_layers
from torch_blockops.quantization.layer_quantizer import LayerQuantizer, check_weight
from torch_blockops.reference.fp8 import BLOCK

# The CPU's quantizers make many fp32 copies of what they are given, so they get this many values at a time.
_SLAB_VALUES = 1 << 21
_NOT_ALL_CACHED = "the Hub is out of reach, and only those of the model's other files that are cached were copied"


@dataclass(frozen=True)
class Conversion:
    bytes_before: int
    bytes_after: int
    # For each quantized layer, the norm of its weight's error over that of its weight.
    errors: dict[str, float]
    choice: Choice
    # The share of the source's bytes that the quantized layers held.
    share: float
    not_copied: list[str]
    warnings: list[str]


def convert(
    model: str, out: Path, format: str, skip: list[str], scale_rule: str | None, device: torch.device
) -> Conversion:
    kind = format_named(format, scale_rule)
    _refuse_existing(out)
    source = Source(model)
    if find_layout(source):
        raise ValueError(f"{model} is already quantized")
    folder, skeleton = source.folder, build_skeleton(source.folder)
    choice = choose_layers(skeleton, kind, skip)
    if not choice.layers:
        message = f"{model} has no torch.nn.Linear that {format} fits and that is not skipped"
        raise ValueError(". ".join([message, *report.reason_lines(choice.reasons)]))
    warnings = [] if source.fetch_companions() else [_NOT_ALL_CACHED]
    companions, shards = companion_files(folder), Shards(source)
    stored = _stored_layers(skeleton, shards, choice.layers)
    if unused := check_whole(skeleton, source, shards):
        warnings.append(f"{type(skeleton).__name__} has no place for these tensors: {report.listed(unused)}")
    warnings += adapter_warnings(source)
    config = {key: value for key, value in read_json(folder / "config.json").items() if key != "transformers_weights"}
    config["quantization_config"] = quantization_config(skeleton, kind, stored, shards.shapes)
    quantizer = LayerQuantizer(kind, scale_rule, choice.joined, lambda name: shards.read(f"{stored[name]}.weight"))
    layer_names = {f"{each}.weight": name for name, each in stored.items()}
    splits_experts = kind is not FP8 and bool(split_experts.modules_in(skeleton))
    not_copied = left_behind(folder, [*companions, *shards.keys, *folder.glob("*.index.json")])
    with _appearing_whole(out) as partial:
        for path in companions:
            (copy := partial / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        write_json(partial / "config.json", config)
        errors = _write_shards(shards, partial, quantizer, layer_names, splits_experts, device)
    share = sum(map(shards.nbytes, layer_names)) / sum(map(shards.nbytes, shards.shapes))
    warnings += filter(None, [report.small_share_warning(share)])
    return Conversion(
        bytes_before=sum(path.stat().st_size for path in shards.keys),
        bytes_after=sum(path.stat().st_size for path in out.glob("model*.safetensors")),
        errors=errors,
        choice=choice,
        share=share,
        not_copied=not_copied,
        warnings=warnings + misreadings(skeleton, kind, choice.layers, config["quantization_config"]),
    )


def _stored_layers(skeleton: Any, shards: Shards, layers: dict[str, torch.nn.Linear]) -> dict[str, str]:
    found = stored_names(skeleton, shards.shapes)
    stored = {name: found.get(name, name) for name in layers}
    for name, layer in layers.items():
        if (key := f"{stored[name]}.weight") not in shards:
            raise ValueError(f"{shards.folder} has no tensor {key}")
        if shards.holds_codes(key):
            raise ValueError(f"{shards.describe(key)} is already quantized")
        if (came := list(shards.shapes[key])) != (needed := list(layer.weight.shape)):
            raise ValueError(f"{shards.describe(key)} has shape {came}, but must have {needed}")
    return stored


def _write_shards(
    shards: Shards,
    folder: Path,
    quantizer: LayerQuantizer,
    layer_names: dict[str, str],
    splits_experts: bool,
    device: torch.device,
) -> dict[str, float]:
    writer, errors = ShardWriter(folder, len(shards.keys)), {}
    with tqdm(total=len(shards.shapes), desc="Quantizing", unit="tensor", leave=False, disable=None) as progress:
        for keys in shards.keys.values():
            tensors: dict[str, Tensor] = {}
            for key in keys:
                if (name := layer_names.get(key)) is not None:
                    check_weight(shards.describe(key), weight := shards.read(key))
                    state, errors[name] = _quantized(quantizer, name, weight, device)
                    tensors |= {key.removesuffix("weight") + suffix: tensor for suffix, tensor in state.items()}
                elif splits_experts:
                    tensors |= split_experts.split(key, shards.read(key))
                else:
                    tensors[key] = shards.read(key)
                progress.update()
            writer.write(tensors)
    return errors


def _quantized(
    quantizer: LayerQuantizer, name: str, weight: Tensor, device: torch.device
) -> tuple[dict[str, Tensor], float]:
    """Return the layer's tensors, on the CPU, and its relative error."""
    states, squared_error, squared_norm = [], 0.0, 0.0
    for slab in weight.split(max(_SLAB_VALUES // weight.shape[1] // BLOCK, 1) * BLOCK):
        linear = torch.nn.Linear(slab.shape[1], slab.shape[0], bias=False, device="meta")
        linear.weight = torch.nn.Parameter(slab.to(device), requires_grad=False)
        layer, exact = quantizer.quantized(name, linear), linear.weight.double()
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
