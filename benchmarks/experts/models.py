"""The two models, built on the device with weights that are already quantized."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter

import torch_blockops
from benchmarks.products.weights import GLOBAL_SCALE, random_weight
from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.nn.stacked_linear import StackedLinear

# The root mean square of `random_weight`'s values, in both formats.
_SIZE_OF_WEIGHTS = 0.025
# With a larger output, attention makes all tokens alike, so that they pick the same few experts.
_ATTENTION_GAIN = 0.125


class Mixture(NamedTuple):
    family: str
    format: str
    # As its published checkpoints do. The head and the embedding are in bf16.
    quantizes_attention: bool
    # With much more, one rounding that changes a pick changes those of every later layer, and no check could pass.
    experts_gain: float
    settings: dict[str, Any]


def _settings(layers: int, vocabulary: int, hidden: int, heads: tuple[int, int, int], **others: Any) -> dict[str, Any]:
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"num_hidden_layers": layers, "vocab_size": vocabulary, "hidden_size": hidden, **attention, **others}


_QWEN3 = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_GPT_OSS = {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880}
MODELS = {
    "qwen3-30b-a3b": Mixture("qwen3_moe", "nvfp4", True, 0.5, _settings(48, 151936, 2048, (32, 4, 128), **_QWEN3)),
    "gpt-oss-20b": Mixture("gpt_oss", "mxfp4", False, 0.125, _settings(24, 201088, 2880, (64, 8, 64), **_GPT_OSS)),
}


def skeleton(mixture: Mixture, **changes: Any) -> Any:
    """The stock model on the meta device."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(mixture.family, **mixture.settings | changes, eos_token_id=None)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def stock_experts(mixture: Mixture) -> Any:
    return skeleton(mixture, num_hidden_layers=1).model.layers[0].mlp.experts


def _layer(format: str, outputs: int, width: int) -> Any:
    return getattr(torch_blockops.nn, f"{format.upper()}Linear")(width, outputs, False, "meta")


def _fill(layer: Any, format: str, count: tuple[int, ...], device: str, gain: float) -> None:
    """The output is `gain` times the size of the input, in MXFP4 to the nearest power of two."""
    weight = random_weight(format, (*count, 1)[0] * layer.out_features, layer.in_features, device)
    shape, factor = (*count, layer.out_features, -1), gain / (_SIZE_OF_WEIGHTS * layer.in_features**0.5)
    layer.weight_packed = weight.data.view(shape)
    if format == "nvfp4":
        layer.weight_scale = weight.scales.view(shape)
        layer.weight_global_scale = torch.full((*count, 1), 1 / (GLOBAL_SCALE * factor), device=device)
    else:
        exponents = weight.scales.view(torch.uint8).to(torch.int16) + round(math.log2(factor))
        layer.weight_scale = exponents.to(torch.uint8).view(layer.weight_scale.dtype).view(shape)


def random_experts(stock: Any, format: str, device: str, gain: float = 1.0) -> QuantizedExperts:
    count, *sizes = stock.down_proj.shape
    hidden, inner = sizes[::-1] if stock.is_transposed else sizes
    projections = {}
    for name, shape in {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}.items():
        stack = projections[name] = StackedLinear([_layer(format, *shape)])
        stack.count = count
        _fill(stack, format, (count,), device, gain if name == "down_proj" else 1)
    experts = QuantizedExperts(stock, projections)
    for name, bias in stock.named_parameters():
        if name.endswith("_bias"):
            setattr(experts, name, Parameter(torch.randn_like(bias, device=device) * gain / 8, requires_grad=False))
    return experts.eval()


def _fill_plain(module: Module, device: str, gain: float) -> None:
    for name, blank in list(module.named_parameters(recurse=False)):
        spread = 1 if isinstance(module, torch.nn.Embedding) else blank.shape[1] ** -0.5 if blank.ndim == 2 else 0.1
        mean = 1 if blank.ndim == 1 and name == "weight" else 0
        weight = torch.empty_like(blank, device=device).normal_(mean, spread * gain)
        setattr(module, name, Parameter(weight, requires_grad=False))


def random_model(mixture: Mixture, device: str, **changes: Any) -> Any:
    model = skeleton(mixture, **changes)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    torch.manual_seed(0)
    for name, module in list(model.named_modules()):
        gain = _ATTENTION_GAIN if name.endswith(".o_proj") else 1.0
        if name.endswith(".experts"):
            model.set_submodule(name, random_experts(module, mixture.format, device, mixture.experts_gain))
        elif name.endswith("_proj") and mixture.quantizes_attention:
            model.set_submodule(name, layer := _layer(mixture.format, *module.weight.shape))
            _fill(layer, mixture.format, (), device, gain)
        else:
            _fill_plain(module, device, gain)
    return model.eval()
