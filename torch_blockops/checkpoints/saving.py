"""Has `save_pretrained` describe the quantized layers that a model holds at that moment. Importing this installs it.

A configuration written beforehand cannot do that. A model does not know that a part of it was quantized, its parts
share its configuration but have other names, and `transformers` has no hook that runs before the file is written.
"""

import functools
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from torch_blockops.checkpoints._compat import offloaded_tensor, saves_only_adapters
from torch_blockops.checkpoints.description import config_of_layers
from torch_blockops.checkpoints.file_names import layers_stored_whole
from torch_blockops.checkpoints.layouts import PACKED
from torch_blockops.checkpoints.misreadings import misreadings
from torch_blockops.checkpoints.shards import INDEX, SINGLE
from torch_blockops.checkpoints.writing import Writing
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.nn.quantized_module import QuantizedModule
from torch_blockops.nn.stacked_linear import StackedLinear
from torch_blockops.quantization._compat import is_adapter_wrapper, is_sharded
from torch_blockops.quantization.formats import module_formats
from torch_blockops.quantization.report import listed

_stock_save = PreTrainedModel.save_pretrained


@functools.wraps(_stock_save)
def _save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    if saves_only_adapters(self) or not ((formats := module_formats(self)) or _is_described_in_vain(self)):
        return _stock_save(self, *args, **kwargs)
    call = inspect.signature(_stock_save).bind(self, *args, **kwargs)
    state = call.arguments.get("state_dict")
    if not formats:
        with _described_as(self.config, None) if state is None else nullcontext():
            return _stock_save(self, *args, **kwargs)
    writing = Writing(self, formats)
    _check_saveable(writing)
    if state is not None:
        _check_given_state(self, state)
    settings = config_of_layers(writing, getattr(self.config, "quantization_config", None))
    for warning in misreadings(writing, settings):
        warnings.warn(f"blockops: {warning}", stacklevel=2)
    if writing.changes_state():
        state = self.state_dict() if state is None else state
        # Under their new names, `transformers` would not find those that are offloaded.
        held = {key: offloaded_tensor(self, key) if each.is_meta else each for key, each in state.items()}
        call.arguments["state_dict"] = writing.of_state(held)
    with _described_as(self.config, settings):
        result = _stock_save(*call.args, **call.kwargs)
    _warn_if_hidden(Path(call.arguments["save_directory"]))
    return result


def _is_described_in_vain(model: Any) -> bool:
    """As is a plain model that was built from a quantized one's configuration, or whose layers were all put back."""
    settings = vars(model.config).get("quantization_config")
    if not isinstance(settings, dict) or getattr(model, "hf_quantizer", None) is not None:
        return False
    is_compressed = settings.get("format") in (*PACKED, "float-quantized", "mixed-precision")
    is_ours = settings.get("quant_method") in (("compressed-tensors",) if is_compressed else ("fp8", "mxfp4"))
    return is_ours and not any("weight_scale" in key or each.itemsize == 1 for key, each in model.state_dict().items())


def _check_given_state(model: torch.nn.Module, state: dict[str, Any]) -> None:
    for name, layer in model.named_modules():
        if not isinstance(layer, QuantizedModule):
            continue
        dtypes = {name: None, f"{name}.weight": None} | {
            key: each.dtype for key, each in layer.named_buffers(name, False)
        }
        for key, dtype in dtypes.items():
            # Scales of fp32 are read from any float.
            if (given := state.get(key)) is not None and dtype not in (given.dtype, torch.float32):
                raise ValueError(f"blockops: state_dict has {key} in {given.dtype}, but that layer is quantized")
        if isinstance(layer, StackedLinear) and (lacking := dict(layer.named_buffers(name)).keys() - state.keys()):
            raise ValueError(f"blockops: state_dict has no {min(lacking)}, and experts are saved whole")


def _check_saveable(writing: Writing) -> None:
    model = writing.model
    refusal = f"blockops: this {type(model).__name__} cannot be saved, since"
    if _holds_foreign_codes(model):
        raise ValueError(f"{refusal} another library has quantized some of it, which we cannot describe")
    if any(map(is_sharded, model.modules())):
        raise ValueError(f"{refusal} this process holds only a part of its quantized weights")
    if wrapped := [name for name, module in model.named_modules() if is_adapter_wrapper(module)]:
        raise ValueError(f"{refusal} adapters wrap {listed(wrapped)}; save the PEFT model, or unload the adapters")
    if rearranged := sorted(writing.formats.keys() - {*layers_stored_whole(model), *writing.names}):
        raise ValueError(f"{refusal} transformers would rearrange the codes of {listed(rearranged)}")


def _holds_foreign_codes(model: torch.nn.Module) -> bool:
    others = (each for each in model.modules() if not isinstance(each, QuantizedLinear))
    dtypes = {parameter.dtype for each in others for parameter in each.parameters(recurse=False)} - {torch.bool}
    return getattr(model, "hf_quantizer", None) is not None or any(dtype.itemsize == 1 for dtype in dtypes)


@contextmanager
def _described_as(config: Any, settings: dict[str, Any] | None) -> Iterator[None]:
    """Only for the while, since the object may be shared with models that hold other layers."""

    def exchange(new: Any) -> Any:
        old = vars(config).pop("quantization_config", None)
        if new is not None:
            config.quantization_config = new
        return old

    before = exchange(settings)
    try:
        yield
    finally:
        exchange(before)


def _warn_if_hidden(folder: Path) -> None:
    """`transformers` deletes the shards of an earlier save, but not its single file, which every reader prefers."""
    if (folder / SINGLE).exists() and (folder / INDEX).exists() and any(folder.glob("model-*-of-*.safetensors")):
        warnings.warn(
            f"blockops: {folder / SINGLE} is from an earlier save, and hides this one; delete it", stacklevel=3
        )


PreTrainedModel.save_pretrained = _save_pretrained
