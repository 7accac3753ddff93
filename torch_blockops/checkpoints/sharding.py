"""Tensor and expert parallelism, by `transformers`' own plans.

Each module that is to be quantized keeps its stock class while `from_pretrained` applies the plan, with a tiny probe
for its weight. The plan wraps the module's `forward`, splits its bias, and makes the probe a DTensor, whose placement
says which part this process holds. That part is then read, and the module changes its class in place, so the wrapper
stays. This module imports `transformers`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.nn import Linear, Module
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_blockops._compat import members
from torch_blockops.checkpoints.contents import Pending
from torch_blockops.checkpoints.part import WHOLE, Part
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.quantization._compat import TAKES_LOCAL_TENSORS

_METHOD = "blockops-sharding"


@register_quantization_config(_METHOD)
class _BeforeThePlan(QuantizationConfigMixin):
    """A quantizer is the one public way to reach a model between its construction and its plan."""

    def __init__(self, prepare: Callable[[Module], None]) -> None:
        self.quant_method, self.prepare = _METHOD, prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Preparer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Module, **_: Any) -> None:
        self.quantization_config.prepare(model)


class UnreadTensor:
    """What `transformers` takes in place of a tensor, and indexes to read this process's part."""

    def __init__(self, shards: Shards, key: str) -> None:
        self._shards, self._key = shards, key

    def get_shape(self) -> list[int]:
        return list(self._shards.shapes[self._key])

    def get_dtype(self) -> str:
        return self._shards.dtypes[self._key]

    def __getitem__(self, index: Any) -> Tensor:
        return self._shards.read(self._key, index)


def probe_for(weight: Tensor) -> Tensor:
    """Plans check the number of outputs or of experts, so that stays."""
    return torch.zeros(len(weight), *((1,) if weight.ndim == 2 else (8, 8)), device="cpu")


def keywords(pending: dict[str, Pending], options: dict[str, Any]) -> dict[str, Any]:
    """Those for `from_pretrained`."""
    if not pending:
        return options
    config = options.get("distributed_config", {})
    for size in ("fsdp_size", "dp_replicate_size", "pp_size"):
        if ((config if isinstance(config, dict) else vars(config)).get(size) or 1) > 1:
            raise ValueError(f"blockops.load: {size} must be 1; a quantized model is split only by tp_size and ep_size")

    def prepare(model: Module) -> None:
        for name, each in pending.items():
            module = model.get_submodule(name)
            for parameter in each.keys:
                weight = module.get_parameter(parameter)
                module.register_parameter(parameter, torch.nn.Parameter(probe_for(weight).to(weight)))
            # A bound method would stay that of the stock class.
            vars(module).update({"forward": partial(_forward_of_its_class, module), TAKES_LOCAL_TENSORS: True})

    return options | {"quantization_config": _BeforeThePlan(prepare)}


def read_parts(model: Any, pending: dict[str, Pending]) -> None:
    if pending:
        model.hf_quantizer.remove_quantization_config(model)
    for name, each in pending.items():
        module = model.get_submodule(name)
        probes = [module.get_parameter(parameter) for parameter in each.keys]
        quantized = each.read(part := _part(name, module, probes), probes[0].device)
        if part != WHOLE and not isinstance(module, Linear):
            # In `transformers` 5.17, the wrapper sums the processes' outputs only if a parameter is split.
            quantized.register_parameter("sharding_probe", probes[0])
        _become(module, quantized)


def _forward_of_its_class(module: Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _part(name: str, module: Module, probes: list[Any]) -> Part:
    placements = {each.placements if isinstance(each, DTensor) else () for each in probes}
    if all(placement.is_replicate() for each in placements for placement in each):
        return WHOLE
    dims = {(Shard(0),): 0, (Shard(1),): 1} if isinstance(module, Linear) else {(Shard(0),): 0}
    # A strided placement compares equal to a plain one in some releases.
    if len(placements) > 1 or (placement := placements.pop()) not in dims or type(placement[0]) is not Shard:
        how = "by its outputs or its inputs"
        if not isinstance(module, Linear):
            how = "into whole experts, as ep_size or enable_expert_parallel asks"
        raise ValueError(f"blockops.load: {name} is quantized and can be split only {how}, but the plan does otherwise")
    mesh = probes[0].device_mesh
    return Part(dims[placement], mesh.get_local_rank(), mesh.size())


def _become(module: Module, quantized: Module) -> None:
    biases = {name: parameter for name, parameter in members(module)[0].items() if name.endswith("bias")}
    for own, theirs in zip(members(module), members(quantized), strict=True):
        own.clear()
        own.update(theirs)
    members(module)[0].update(biases)
    module.__class__ = type(quantized)
    vars(module).update({name: value for name, value in vars(quantized).items() if name not in vars(Module())})
    if getattr(module.forward, "func", None) is _forward_of_its_class:
        del vars(module)["forward"], vars(module)[TAKES_LOCAL_TENSORS]
