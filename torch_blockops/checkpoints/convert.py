"""Quantizes a checkpoint into a new folder, a shard at a time."""

import functools
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from torch_blockops.calibration.fit import HEADROOM
from torch_blockops.checkpoints.assembly import adapter_warnings, check_whole
from torch_blockops.checkpoints.calibrating import FittedLayers
from torch_blockops.checkpoints.calibration_text import CalibrationText
from torch_blockops.checkpoints.companions import companion_files, left_behind
from torch_blockops.checkpoints.description import quantization_config
from torch_blockops.checkpoints.files import read_json, write_json
from torch_blockops.checkpoints.layouts import find_layouts
from torch_blockops.checkpoints.misreadings import misreadings
from torch_blockops.checkpoints.shards import Shards, ShardWriter
from torch_blockops.checkpoints.skeleton import build_skeleton
from torch_blockops.checkpoints.source import Source
from torch_blockops.checkpoints.stored_weights import (
    StackedWeight,
    StoredWeight,
    checked_weight,
    replaced_keys,
    replaced_share,
    stored_weights,
)
from torch_blockops.checkpoints.writing import Writing
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization import report
from torch_blockops.quantization.formats import format_named, head_format_named
from torch_blockops.quantization.head import is_tied, untie_settings
from torch_blockops.quantization.layer_choice import Choice, choose_layers
from torch_blockops.quantization.layer_quantizer import LayerQuantizer, linear_of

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
    calibration_tokens: int
    not_copied: list[str]
    warnings: list[str]


def convert(
    model: str,
    out: Path,
    format: str,
    skip: list[str],
    scale_rule: str | None,
    device: torch.device,
    head: str | None = None,
    text: CalibrationText | None = None,
) -> Conversion:
    kind, head_kind = format_named(format, scale_rule), head_format_named(head)
    _refuse_existing(out)
    source = Source(model)
    if find_layouts(source):
        raise ValueError(f"{model} is already quantized")
    folder, skeleton = source.folder, build_skeleton(source)
    choice = choose_layers(skeleton, kind, skip, head_kind)
    if not choice.formats:
        message = f"{model} has no torch.nn.Linear that {format} fits and that is not skipped"
        raise ValueError(". ".join([message, *report.reason_lines(choice.reasons)]))
    warnings = [] if source.fetch_companions() else [_NOT_ALL_CACHED]
    companions, shards = companion_files(folder), Shards(source)
    weights, writing = stored_weights(skeleton, shards, choice), Writing(skeleton, choice.formats)
    if unused := check_whole(skeleton, source, shards):
        warnings.append(f"{type(skeleton).__name__} has no place for these tensors: {report.listed(unused)}")
    warnings += adapter_warnings(source)
    config = _config(folder, shards, weights, writing, choice)
    quantizer = LayerQuantizer(
        kind, scale_rule, choice, functools.partial(checked_weight, shards, weights), HEADROOM if text else 1
    )
    not_copied = left_behind(folder, [*companions, *shards.keys, *folder.glob("*.index.json")])
    tokens = 0
    with _appearing_whole(out) as partial:
        for path in companions:
            (copy := partial / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        write_json(partial / "config.json", config)
        state_of = functools.partial(_rounded, quantizer, device)
        if text:
            scratch = partial.parent
            ids = text.batches(skeleton, folder, lambda: _rounded_copy(model, scratch / "writer", device), device)
            fitted = FittedLayers(scratch, quantizer)
            warnings += report.plain_rounding_warnings(fitted.fit(skeleton, source, shards, choice, ids, device))
            state_of, tokens = functools.partial(_fitted, fitted), sum(map(torch.numel, ids))
        errors = _write_shards(shards, partial, state_of, weights, writing)
    share = replaced_share(shards, weights)
    warnings += filter(None, [report.small_share_warning(share)])
    return Conversion(
        bytes_before=sum(path.stat().st_size for path in shards.keys),
        bytes_after=sum(path.stat().st_size for path in out.glob("model*.safetensors")),
        errors=errors,
        choice=choice,
        share=share,
        calibration_tokens=tokens,
        not_copied=not_copied,
        warnings=warnings + misreadings(writing, config["quantization_config"]),
    )


def _config(
    folder: Path, shards: Shards, weights: dict[str, StoredWeight], writing: Writing, choice: Choice
) -> dict[str, Any]:
    config = {key: value for key, value in read_json(folder / "config.json").items() if key != "transformers_weights"}
    if any(is_tied(writing.model, head) for head in choice.head.values()):
        untie_settings(config)
    stored = {name: weights[name].stored for name in choice.layers | choice.head}
    of_experts = {weight.key for weight in weights.values() if weight.module in choice.experts}
    shapes = {key: shape for key, shape in shards.shapes.items() if key not in of_experts}
    return config | {"quantization_config": quantization_config(writing, stored, shapes)}


def _write_shards(
    shards: Shards,
    folder: Path,
    state_of: Callable[[str, Tensor], tuple[dict[str, Tensor], float]],
    weights: dict[str, StoredWeight],
    writing: Writing,
) -> dict[str, float]:
    writer, errors, replaced = ShardWriter(folder, len(shards.keys)), {}, replaced_keys(weights)
    held_by = defaultdict(list)
    for name, weight in weights.items():
        held_by[weight.key].append(name)
    with tqdm(total=len(shards.shapes), desc="Quantizing", unit="tensor", leave=False, disable=None) as progress:
        for keys in shards.keys.values():
            tensors: dict[str, Tensor] = {}
            for key in keys:
                states = {}
                for name in held_by[key]:
                    states[weights[name]], errors[name] = state_of(name, checked_weight(shards, weights, name))
                tensors |= _as_written(writing, states)
                if key not in replaced:
                    tensors |= writing.of_plain(key, shards.read(key))
                progress.update()
            writer.write(tensors)
    return errors


def _as_written(writing: Writing, states: dict[StoredWeight, dict[str, Tensor]]) -> dict[str, Tensor]:
    """`states` has the buffers of the matrices in one of the source's tensors."""
    if not states:
        return {}
    first = next(iter(states))
    if not isinstance(first, StackedWeight):
        return writing.of_layer(first.module, first.stored, states[first])
    projections = {}
    for projection in first.form.parameters[first.parameter]:
        own = [
            state for each, state in states.items() if isinstance(each, StackedWeight) and each.projection == projection
        ]
        projections[projection] = {buffer: torch.stack([state[buffer] for state in own]) for buffer in own[0]}
    return writing.of_experts(first.module, first.parameter, first.stored, projections)


def _rounded_copy(model: str, out: Path, device: torch.device) -> Path:
    convert(model, out, "nvfp4", [], None, device)
    return out


def _fitted(fitted: FittedLayers, name: str, weight: Tensor) -> tuple[dict[str, Tensor], float]:
    layer, norm = fitted.layer(name, linear_of(weight)), weight.norm(dtype=torch.float32).item()
    return layer.state_dict(), layer._decoded_weight(torch.float32).sub_(weight).norm().item() / norm if norm else 0.0


def _rounded(
    quantizer: LayerQuantizer, device: torch.device, name: str, weight: Tensor
) -> tuple[dict[str, Tensor], float]:
    """Return the layer's tensors, on the CPU, and its relative error."""
    squares = torch.zeros(2, dtype=torch.float64, device=device)

    def add_error(layer: QuantizedLinear, rows: Tensor) -> None:
        exact = rows.double()
        squares.add_(
            torch.stack([(layer._decoded_weight(torch.float32) - exact).square_().sum(), exact.square_().sum()])
        )

    state = quantizer.in_slabs(name, weight, device, add_error).cpu().state_dict()
    squared_error, squared_norm = squares.tolist()
    return state, (squared_error / squared_norm) ** 0.5 if squared_norm else 0.0


def _refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise FileExistsError(f"{out} already exists")


@contextmanager
def _appearing_whole(out: Path) -> Iterator[Path]:
    """Yield a folder that becomes `out` if the block ends well, and is removed if it does not.

    Its parent is scratch space, which is removed in either case.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".blockops-", dir=out.parent) as scratch:
        # The scratch folder itself is private to its owner, which `out` should not be.
        (partial := Path(scratch, "partial")).mkdir()
        yield partial
        _refuse_existing(out)
        partial.rename(out)
