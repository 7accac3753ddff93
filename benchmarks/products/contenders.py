"""Each way to multiply by a weight. A name is `library:format`, and `+fp8` in it means FP8 activations."""

import json
import os
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_blockops
from benchmarks.products.results import BASELINE
from benchmarks.products.weights import GLOBAL_SCALE, Weight

# It takes x. A deep copy of it has weights of its own.
Product = Callable[[Tensor], Tensor]
_find = pkgutil.resolve_name


@dataclass(frozen=True)
class Contender:
    format: str
    build: Callable[[Weight, Sequence[int]], Product]
    """Takes the weight, and the numbers of rows that will come."""
    tolerance: float | None = 0.015
    """Of each row's error, as a share of its norm. None is for what is no product."""
    processes: int = 0
    """How many compile it side by side. Those with none share one."""
    on_request: bool = False


def _ours(weight: Weight, _: Sequence[int], activations: str | None = None) -> Product:
    outputs, width = weight.shape
    layer = getattr(torch_blockops.nn, f"{weight.format.upper()}Linear")(width, outputs, False, "meta")
    layer.activations = activations
    if weight.format == "fp8":
        layer.weight, layer.weight_scale_inv = weight.data, weight.scales
    else:
        layer.weight_packed, layer.weight_scale = weight.data, weight.scales.view(layer.weight_scale.dtype)
    if weight.format == "nvfp4":
        layer.weight_global_scale = torch.tensor([1 / GLOBAL_SCALE], device=weight.data.device)
    return layer


def _cublas(weight: Weight, _: Sequence[int]) -> Product:
    return partial(lambda decoded, x: F.linear(x, decoded), weight.decoded(torch.bfloat16))


def _decode_and_cublas(weight: Weight, _: Sequence[int]) -> Product:
    decode = getattr(torch_blockops, f"dequantize_{weight.format}")
    tensors = [weight.data, weight.scales]
    if weight.format == "nvfp4":
        tensors.append(torch.tensor(GLOBAL_SCALE, device=weight.data.device))
    return partial(lambda tensors, x: F.linear(x, decode(*tensors)), tensors)


def _copy(weight: Weight, _: Sequence[int]) -> Product:
    """It reads one half of the weight's bytes, and writes the other."""
    words = torch.ones((weight.data.nbytes + weight.scales.nbytes) // 1024, 256, device=weight.data.device)
    half = len(words) // 2
    return partial(lambda words, _: words[:half].copy_(words[-half:]), words)


_HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "fp8 by channel": {"dtype": "float8e4m3"},
}


def _humming(weight: Weight, rows: Sequence[int], activations: str | None = None) -> Product:
    os.environ.setdefault("HUMMING_MAX_PARALLEL_BUILD_WORKERS", "6")
    # An NVRTC from pip finds its builtins only on this path.
    nvrtc = os.path.dirname(_find("humming.utils.nvrtc:get_nvrtc_library_path")())
    if nvrtc not in (path := os.environ.get("LD_LIBRARY_PATH", "")).split(":"):
        os.environ["LD_LIBRARY_PATH"] = f"{path}:{nvrtc}".lstrip(":")
    with torch.device(weight.data.device):
        layer = _find("humming.layer:HummingLayer")(
            *weight.shape,
            weight_config=dict(_HUMMING_WEIGHTS[weight.format]),
            input_config=activations and {"dtype": activations},
            torch_dtype=torch.bfloat16,
        )
        stored = {"weight": weight.data.view(torch.int32), "weight_scale": weight.scales.to(layer.weight_scale.dtype)}
        if weight.format == "nvfp4":
            stored["weight_scale_2"] = torch.tensor([GLOBAL_SCALE])
    layer.load_from_tensors(stored)
    layer.transform()
    config, forward = layer.humming_config, _find("humming.forward:humming_forward")
    # Its own table, cut to what these rows reach. It leaves overlapping launches off, which ours have.
    table = [
        [low, high, choice | {"use_pdl": True}]
        for low, high, choice in _find("humming.tune:get_heuristics_config")(config)
        if any(low < each <= high for each in rows)
    ]
    tuning, names = json.dumps(table), ("weight", "weight_scale", "weight_scale_2", "locks")
    tensors = {name: each.detach() for name in names if (each := getattr(layer, name, None)) is not None}
    return partial(lambda tensors, x: forward(config, x, tuning_config=tuning, **tensors), tensors)


def _triton_kernels(weight: Weight, _: Sequence[int]) -> Product:
    """One expert, in the layouts that it chooses for the card."""
    ogs, tensor, layout = (
        _find(f"triton_kernels.{each}") for each in ("matmul_ogs", "tensor", "tensor_details.layout")
    )

    def converted(bytes_: Tensor, dtype: Any, chosen: tuple[Any, dict[str, Any]]) -> Any:
        wrapped = tensor.wrap_torch_tensor(bytes_.view(torch.uint8)[None].mT, dtype=dtype)
        return tensor.convert_layout(wrapped, chosen[0], **chosen[1])

    def product(data: Any, config: Any, x: Tensor) -> Tensor:
        return ogs.matmul_ogs(x, data, None, precision_config=config)

    data = converted(weight.data, tensor.FP4, layout.make_default_matmul_mxfp4_w_layout(mx_axis=1))
    scales = converted(weight.scales, None, layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8))
    return partial(product, data, ogs.PrecisionConfig(weight_scale=scales))


def _quack(weight: Weight, _: Sequence[int]) -> Product:
    quack = _find("quack.gemm_w4")
    prepared = quack.prepare_w4_weight(weight.data, weight.scales, "nvfp4")
    return partial(lambda own, x: quack.gemm_w4a16(x, *own, tensor_scale=GLOBAL_SCALE, wformat="nvfp4"), prepared)


# Rounding to E4M3 costs 2.7%, for the activations and again for a 4-bit weight.
_ROUNDED = 0.06
CONTENDERS = {
    BASELINE: Contender("nvfp4", _cublas),
    "ours:nvfp4": Contender("nvfp4", _ours, processes=4),
    "ours:mxfp4": Contender("mxfp4", _ours, processes=4),
    "ours:fp8": Contender("fp8", _ours, _ROUNDED, 2),
    "ours:nvfp4+fp8": Contender("nvfp4", partial(_ours, activations="fp8"), _ROUNDED, 2),
    "ours:mxfp4+fp8": Contender("mxfp4", partial(_ours, activations="fp8"), _ROUNDED, 2),
    "humming:nvfp4": Contender("nvfp4", _humming, processes=1),
    "humming:mxfp4": Contender("mxfp4", _humming, processes=1),
    "humming:fp8": Contender("fp8 by channel", _humming, processes=1),
    "humming:mxfp4+fp8": Contender("mxfp4", partial(_humming, activations="float8e4m3"), _ROUNDED, 1),
    "triton_kernels:mxfp4": Contender("mxfp4", _triton_kernels, processes=4),
    "quack:nvfp4": Contender("nvfp4", _quack, processes=4, on_request=True),
    "decode:nvfp4": Contender("nvfp4", _decode_and_cublas),
    **{f"copy:{format}": Contender(format, _copy, None) for format in ("nvfp4", "mxfp4", "fp8")},
}
