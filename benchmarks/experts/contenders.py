"""Each way to run one layer's experts. With `+routing` it starts from the router's logits, and else from its picks."""

import copy
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_blockops
from benchmarks.products.weights import Weight
from torch_blockops.nn.experts import QuantizedExperts


class Tokens(NamedTuple):
    x: Tensor
    logits: Tensor
    indices: Tensor
    weights: Tensor


# A deep copy of it has weights of its own.
Layer = Callable[[Tokens], Tensor]


def _run(experts: Any, tokens: Tokens) -> Tensor:
    return experts(tokens.x, tokens.indices, tokens.weights)


def _route_and_run(experts: Any, tokens: Tokens) -> Tensor:
    weights, indices = torch_blockops.route_tokens(tokens.logits, tokens.indices.shape[1])
    return experts(tokens.x, indices, weights)


def decoded(experts: Any, implementation: str) -> Any:
    """The stock module in bf16, decoded in plain PyTorch."""

    def matrices(name: str) -> Tensor:
        data, scales, *global_scale = getattr(experts, name).stack
        scales = scales if global_scale else scales.view(torch.float8_e8m0fnu)
        weight = Weight("nvfp4" if global_scale else "mxfp4", data.flatten(0, 1), scales.flatten(0, 1))
        # All experts have one global scale.
        multiplier = 1 / global_scale[0].flatten()[0].item() if global_scale else 1.0
        return weight.decoded(torch.bfloat16, multiplier).unflatten(0, data.shape[:2])

    stock, form = copy.deepcopy(experts.weightless), experts.form
    stock.config._experts_implementation = implementation
    tensors = {name: bias.detach().clone() for name, bias in experts.named_parameters()}
    for parameter, projections in form.parameters.items():
        joined = form.join([matrices(name) for name in projections], -2)
        tensors[parameter] = joined.mT.contiguous() if form.is_transposed else joined
    stock.load_state_dict(tensors, assign=True)
    return stock.requires_grad_(False)


def _triton_kernels(experts: Any) -> Layer:
    """Called as OpenAI's implementation of gpt-oss calls it."""
    names = "matmul_ogs", "routing", "swiglu", "tensor", "tensor_details.layout"
    ogs, routing, swiglu, tensor, layout = (pkgutil.resolve_name(f"triton_kernels.{each}") for each in names)

    def converted(bytes_: Tensor, dtype: Any, chosen: tuple[Any, dict[str, Any]]) -> Any:
        return tensor.convert_layout(tensor.wrap_torch_tensor(bytes_.mT, dtype=dtype), chosen[0], **chosen[1])

    def prepared(data: Tensor, scales: Tensor, bias: Tensor) -> tuple[Any, Tensor, Any]:
        of_scales = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
        config = ogs.PrecisionConfig(weight_scale=converted(scales, None, of_scales))
        return converted(data, tensor.FP4, layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)), bias.float(), config

    gate_up = [
        experts.form.join(list(pair), -2) for pair in zip(experts.gate_proj.stack, experts.up_proj.stack, strict=True)
    ]
    data, scales = experts.down_proj.stack
    matrices = (
        prepared(gate_up[0], gate_up[1], experts.gate_up_proj_bias),
        prepared(data, scales, experts.down_proj_bias),
    )
    clamping = experts.weightless.alpha, experts.weightless.limit
    activation = ogs.FusedActivation(ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit")), clamping, 2)

    def run(matrices: Any, tokens: Tokens) -> Tensor:
        (*first, of_first), (*down, of_down) = matrices
        routed, gather, scatter = routing.routing(tokens.logits, tokens.indices.shape[1])
        hidden = ogs.matmul_ogs(
            tokens.x, *first, routed, gather, precision_config=of_first, fused_activation=activation
        )
        return ogs.matmul_ogs(
            hidden, *down, routed, scatter_indx=scatter, precision_config=of_down, gammas=routed.gate_scal
        )

    return partial(run, matrices)


def _with_fp8_activations(experts: QuantizedExperts) -> Layer:
    twin = copy.copy(experts)
    twin.activations = "fp8"
    return partial(_run, twin)


def _ours_in_bf16(experts: QuantizedExperts) -> Layer:
    return partial(_run, torch_blockops.patch(decoded(experts, "grouped_mm")))


CONTENDERS: dict[str, Callable[[QuantizedExperts], Layer]] = {
    "ours": lambda experts: partial(_run, experts),
    "ours+routing": lambda experts: partial(_route_and_run, experts),
    "ours+fp8": _with_fp8_activations,
    "ours:bf16": _ours_in_bf16,
    "stock:grouped_mm": lambda experts: partial(_run, decoded(experts, "grouped_mm")),
    "stock:batched_mm": lambda experts: partial(_run, decoded(experts, "batched_mm")),
    "triton_kernels+routing": _triton_kernels,
}


def applies(contender: str, format: str, tokens: int) -> bool:
    """`batched_mm` copies an expert for each pick, and `patch` leaves gpt-oss's transposed experts."""
    only = {
        "stock:batched_mm": tokens <= 16,
        "ours+fp8": tokens >= 2048,
        "triton_kernels+routing": format == "mxfp4",
        "ours:bf16": format == "nvfp4",
    }
    return only.get(contender, True)
