"""Puts a model on one device or, by a `device_map`, on several. Its quantized modules are read straight onto theirs."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from torch_blockops.checkpoints import _compat
from torch_blockops.checkpoints.contents import Pending
from torch_blockops.checkpoints.part import WHOLE
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.experts import take_biases
from torch_blockops.quantization.formats import Format


def place(
    model: Any,
    pending: dict[str, Pending],
    device: torch.device,
    device_map: Any = None,
    max_memory: dict[Any, Any] | None = None,
    offload_folder: Any = None,
) -> None:
    """`model` is on the CPU, with stand-ins for the weights of the `pending` modules."""
    places = {"": device} if device_map is None else _resolved(model, pending, device_map, max_memory)
    if "disk" in places.values() and offload_folder is None:
        raise ValueError("blockops.load: device_map puts some of the model on the disk, but there is no offload_folder")
    devices = {name: _device_of(name, places) for name in pending}
    for name, each in pending.items():
        module, plain = each.read(WHOLE, devices[name]), model.get_submodule(name)
        if isinstance(module, QuantizedLinear):
            module.bias = plain.bias
        else:
            take_biases(module, plain)
        model.set_submodule(name, module)
    if len(set(places.values())) == 1 and "disk" not in places.values():
        model.to(next(iter(places.values())))
    else:
        _compat.dispatch(
            model, places, _own_folder(model, places, offload_folder) if "disk" in places.values() else None
        )


def is_one_gpu(device_map: Any) -> bool:
    """Whether a device, or a `device_map` as it was given, is sure to put all of a model on the same GPU."""
    first, *others = device_map.values() if isinstance(device_map, dict) and device_map else [device_map]
    return (isinstance(first, int) or str(first).startswith("cuda")) and all(each == first for each in others)


def _resolved(model: Any, pending: dict[str, Pending], device_map: Any, max_memory: Any) -> dict[str, Any]:
    for name, each in pending.items():
        plain = model.get_submodule(name)
        for parameter in each.keys:
            # So that it counts at the size that it will have.
            size = int(plain.get_parameter(parameter).numel() * _bytes_per_weight(each.format))
            bytes_ = torch.zeros((), dtype=torch.uint8, device="cpu").expand(size)
            plain.register_parameter(parameter, torch.nn.Parameter(bytes_, requires_grad=False))
    return _compat.resolved_device_map(model, device_map, max_memory)


def _bytes_per_weight(format: Format) -> float:
    side = 1024
    return sum(each.nbytes for each in format.layer(side, side, False, "meta", None).buffers()) / side**2


def _device_of(name: str, places: dict[str, Any]) -> torch.device:
    owners = [owner for owner in places if not owner or f"{name}.".startswith(f"{owner}.")]
    if not owners:
        raise ValueError(f"blockops.load: device_map has no device for the whole of {name}, which is quantized")
    place = places[max(owners, key=len)]
    return torch.device("cpu" if place == "disk" else place)


def _own_folder(model: Any, places: dict[str, Any], offload_folder: Any) -> str:
    """Accelerate names its files for the tensors alone, so two models in one folder would take each other's weights."""
    from accelerate.utils import offload_state_dict  # type: ignore[import-untyped]

    Path(offload_folder).mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="blockops-", dir=Path(offload_folder).absolute())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # It writes those of every module but the root by itself.
    if places.get("") == "disk":
        offload_state_dict(folder, model.state_dict())
    return folder
