"""The ways in which files hold our formats, and which of them a checkpoint takes."""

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
    # For each buffer of our layer, the last part of its name in the files.
    suffixes: dict[str, str]
    # Whether the files hold g, where our layer holds 1/g.
    inverts_global_scale: bool = False


_FP8 = FileLayout(FP8, {name: name for name in ("weight", "weight_scale_inv")})
_COMPRESSED_TENSORS = {
    each.settings()["format"]: FileLayout(each, {name: name for name in each.layer._weight_buffers})
    for each in (NVFP4, MXFP4)
}
_MODELOPT = FileLayout(
    NVFP4,
    {"weight_packed": "weight", "weight_scale": "weight_scale", "weight_global_scale": "weight_scale_2"},
    inverts_global_scale=True,
)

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


def find_layout(source: Source) -> FileLayout | None:
    """Return None for a checkpoint that is not quantized, and raise for one in a scheme that we do not read."""
    path, settings = source.folder / "config.json", described_settings(source.folder)
    method = settings.get("quant_method")
    # Older releases of ModelOpt describe their scheme only in a file of its own.
    if method is None and source.file("hf_quant_config.json").exists():
        path, method = source.folder / "hf_quant_config.json", "modelopt"
        settings = _section(path, read_json(path), "quantization")
    elif not settings:
        return None

    def require(name: str, came: Any, *allowed: Any) -> None:
        if came not in allowed:
            raise ValueError(f"{path} has {name} {came!r}, but only {' or '.join(map(repr, allowed))} can be read")

    require("quant_method", method, "compressed-tensors", "modelopt", "fp8")
    if method == "fp8":
        require("weight_block_size", settings.get("weight_block_size"), [BLOCK, BLOCK])
        return _FP8
    if method == "modelopt":
        require("quant_algo", settings.get("quant_algo"), "NVFP4", "W4A16_NVFP4")
        return _MODELOPT
    require("format", settings.get("format"), *_COMPRESSED_TENSORS)
    if settings.get("transform_config"):
        raise ValueError(f"{path} has a transform_config, but rotated weights cannot be read")
    return _COMPRESSED_TENSORS[settings["format"]]


def _section(path: Path, settings: dict[str, Any], name: str) -> dict[str, Any]:
    section = settings.get(name) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{path} has {name} {section!r}, but it must be a JSON object")
    return section
