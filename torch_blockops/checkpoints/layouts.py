"""The ways in which files hold our formats, and which of them a checkpoint may take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_blockops.checkpoints.files import read_json
from torch_blockops.checkpoints.source import Source
from torch_blockops.quantization.formats import FP8, MXFP4, NVFP4, Format
from torch_blockops.reference.fp8 import BLOCK


@dataclass(frozen=True)
class FileLayout:
    format: Format
    # For each buffer of our layer, the last part of its name in the files. The codes are first.
    suffixes: dict[str, str]
    # Whether the files hold g, where our layer holds 1/g.
    inverts_global_scale: bool = False
    # Whether stacked codes are [experts, N, blocks, bytes].
    has_block_dimension: bool = False
    # Whether FP8's scales may also be by channel or for the whole tensor, which their shape then shows.
    has_other_scalings: bool = False

    def stacked_key(self, parameter: str, buffer: str) -> str:
        """The name of a tensor for stacked experts, as `gate_up_proj_scale_inv` is for `weight_scale_inv`."""
        suffix = self.suffixes[buffer]
        return parameter + (suffix.removeprefix("weight") if suffix in ("weight", "weight_scale_inv") else f"_{suffix}")


def _fp8(scale: str, has_other_scalings: bool) -> FileLayout:
    return FileLayout(FP8, {"weight": "weight", "weight_scale_inv": scale}, has_other_scalings=has_other_scalings)


BLOCKWISE_FP8, PLAIN_FP8 = _fp8("weight_scale_inv", False), _fp8("weight_scale", True)
GPT_OSS = FileLayout(MXFP4, {"weight_packed": "blocks", "weight_scale": "scales"}, has_block_dimension=True)
PACKED = {
    f"{each.name}-pack-quantized": FileLayout(each, {name: name for name in each.layer._weight_buffers})
    for each in (NVFP4, MXFP4)
}
_COMPRESSED_TENSORS = PACKED | {"float-quantized": PLAIN_FP8, "naive-quantized": PLAIN_FP8}
_MODELOPT_NVFP4 = FileLayout(
    NVFP4,
    {"weight_packed": "weight", "weight_scale": "weight_scale", "weight_global_scale": "weight_scale_2"},
    inverts_global_scale=True,
)
_MODELOPT = {
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4,
    "FP8": PLAIN_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": PLAIN_FP8,
}

# Calibration for activations and for the KV cache, which our layers have no use for.
CALIBRATION_SUFFIXES = frozenset(
    {"input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale", "kv_scale"}
    | {f"{tensor}_{kind}" for tensor in "qkv" for kind in ("scale", "global_scale", "zero_point", "bias")}
)


def described_settings(folder: Path) -> dict[str, Any]:
    """The `quantization_config` in config.json, which is empty if there is none."""
    path = folder / "config.json"
    config = read_json(path)
    settings = _section(path, config, "quantization_config")
    return settings or _section(path, _section(path, config, "text_config"), "quantization_config")


def find_layouts(source: Source) -> list[FileLayout]:
    """Return none for a checkpoint that is not quantized, and raise for one with a scheme that we do not read."""
    path, settings = source.folder / "config.json", described_settings(source.folder)
    method = settings.get("quant_method")
    # Older releases of ModelOpt describe their scheme only in a file of its own.
    if method is None and source.file("hf_quant_config.json").exists():
        path, method = source.folder / "hf_quant_config.json", "modelopt"
        settings = _section(path, read_json(path), "quantization")
    elif not settings:
        return []
    _require(path, "quant_method", method, "compressed-tensors", "modelopt", "fp8", "mxfp4")
    if method == "mxfp4":
        return [GPT_OSS]
    if method == "fp8":
        _require(path, "weight_block_size", block := settings.get("weight_block_size"), [BLOCK, BLOCK], None)
        return [_fp8(scale, block is None) for scale in ("weight_scale_inv", "weight_scale", "scale")]
    layouts = _modelopt(path, settings) if method == "modelopt" else _compressed_tensors(path, settings)
    if not layouts:
        raise ValueError(f"{path} describes no quantized weights in its quantization_config")
    return layouts


def _modelopt(path: Path, settings: dict[str, Any]) -> list[FileLayout]:
    _require(path, "quant_algo", settings.get("quant_algo"), *_MODELOPT, "MIXED_PRECISION")
    if settings["quant_algo"] in _MODELOPT:
        return [_MODELOPT[settings["quant_algo"]]]
    layers = _section(path, settings, "quantized_layers")
    algorithms = [_section(path, layers, name).get("quant_algo") for name in layers]
    for algorithm in algorithms:
        _require(path, "a layer with quant_algo", algorithm, *_MODELOPT)
    return [layout for name, layout in _MODELOPT.items() if name in algorithms]


def _compressed_tensors(path: Path, settings: dict[str, Any]) -> list[FileLayout]:
    _require(path, "format", overall := settings.get("format"), *_COMPRESSED_TENSORS, "mixed-precision")
    if settings.get("transform_config"):
        raise ValueError(f"{path} has a transform_config, but rotated weights cannot be read")
    if overall in PACKED:
        return [PACKED[overall]]
    groups, layouts = _section(path, settings, "config_groups"), []
    for name in groups:
        group = _section(path, groups, name)
        if not (weights := _section(path, group, "weights")):
            continue
        format: Any = group.get("format") or overall
        _require(path, f"{name} with format", format, *_COMPRESSED_TENSORS)
        layouts.append(_COMPRESSED_TENSORS[format])
        if format not in PACKED:
            _require(path, f"{name} with weights of type", weights.get("type"), "float")
            _require(path, f"{name} with num_bits", weights.get("num_bits"), 8)
            _require(path, f"{name} with symmetric", weights.get("symmetric", True), True)
            _require(path, f"{name} with strategy", weights.get("strategy"), "block", "channel", "tensor")
            _require(path, f"{name} with block_structure", weights.get("block_structure"), [BLOCK, BLOCK], None)
    return layouts


def _require(path: Path, name: str, came: Any, *allowed: Any) -> None:
    if came not in allowed:
        raise ValueError(f"{path} has {name} {came!r}, but only {' or '.join(map(repr, allowed))} can be read")


def _section(path: Path, settings: dict[str, Any], name: str) -> dict[str, Any]:
    section = settings.get(name) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{path} has {name} {section!r}, but it must be a JSON object")
    return section
