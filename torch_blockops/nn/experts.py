from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops._compat import constant_when_compiled
from torch_blockops.functional.experts import experts_mlp
from torch_blockops.models.originals import is_watched
from torch_blockops.models.recognition.expert_gates import activation_of, gate_and_up, learn_activation
from torch_blockops.nn import _compat
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.fp4_linear import FP4Linear
from torch_blockops.nn.stacked_linear import StackedLinear
from torch_blockops.ops import checks
from torch_blockops.reference.experts import biased, mixed

# Elsewhere the op is its fp64 reference, which is slow and rounds otherwise than the stock module.
FUSED_ON = ("cuda",)
_KERNEL_WIDTH = 64


@constant_when_compiled
def has_kernels(device: torch.device) -> bool:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and gpu.runs_kernels(device.index)


@constant_when_compiled
def _least_fp8_picks() -> int:
    return gpu.kernels.experts.LEAST_FP8_PICKS


def _are_at_least(picks: int, least: int) -> bool:
    if not torch.compiler.is_compiling():
        return picks >= least
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    # Most batches have too few picks, so a dynamic number counts as that.
    return statically_known_true(picks >= least)


def suits_kernels(x: Tensor, *widths: int) -> bool:
    """For the callers that have a better way than the one that `experts_mlp` falls back on."""
    return x.itemsize == 2 and all(each % _KERNEL_WIDTH == 0 for each in widths) and has_kernels(x.device)


def biases_of(experts: Any, form: ExpertForm) -> list[Tensor]:
    """As `experts_mlp` takes them."""
    joined = getattr(experts, "gate_up_proj_bias", None)
    return [] if joined is None else [*gate_and_up(joined, not form.is_interleaved), experts.down_proj_bias]


class QuantizedExperts(torch.nn.Module):
    """Takes the place of a `transformers` module of stacked experts, and is called as that is.

    Its children `gate_proj`, `up_proj` and `down_proj` hold the weights, and the biases keep their names. Inputs are
    not quantized, unless `activations` is `"fp8"` and that is faster: for 4-bit weights and many tokens, in inference.
    `weightless` is the stock module on the meta device, which has the family's activation.
    """

    down_proj: StackedLinear
    activations: str | None = None

    def __init__(self, weightless: torch.nn.Module, projections: dict[str, StackedLinear]) -> None:
        super().__init__()
        # In a tuple, it does not become a child.
        self._weightless = (weightless,)
        for name in self.form.projections:
            self.add_module(name, projections[name])
        for name in self.form.parameters:
            self.register_parameter(f"{name}_bias", None)
        self.num_experts = self.down_proj.count
        learn_activation(weightless)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        learn_activation(self.weightless)

    def __setattr__(self, name: str, value: Any) -> None:
        """The activation and its numbers, such as `limit`, are read from the stock module, so they are set there."""
        stock = vars(self).get("_weightless", (None,))[0]
        is_number = stock is not None and name != "num_experts" and type(vars(stock).get(name)) in (int, float)
        if is_number or (stock is not None and name in ("act_fn", "_apply_gate")):
            setattr(stock, name, value)
        # The stock module's child is none of ours.
        if name != "act_fn":
            super().__setattr__(name, value)

    @property
    def act_fn(self) -> Any:
        return self.weightless.act_fn

    @property
    def weightless(self) -> Any:
        return self._weightless[0]

    @property
    def form(self) -> ExpertForm:
        return ExpertForm.of(self.weightless)

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """Without a routing, as in Llama 4, each expert in turn takes an equal share of the rows."""
        self._check_routing(hidden_states, top_k_index, top_k_weights)
        device = "cuda" if hidden_states.is_cuda else "cpu"
        x = hidden_states.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else hidden_states
        fused = self._fused_arguments() if x.device.type in FUSED_ON else None
        if top_k_index is None or top_k_weights is None:
            return self._in_turn(x, fused)
        if fused is None:
            return mixed(x, top_k_index, top_k_weights, self.num_experts, self._mlp).to(hidden_states.dtype)
        return self._on_the_op(x, top_k_index, top_k_weights, fused).to(hidden_states.dtype)

    def _check_routing(self, x: Tensor, indices: Tensor | None, weights: Tensor | None) -> None:
        """Off the op, a routing of another shape would broadcast, or drop tokens."""
        # Only Llama 4's experts, which are called without a routing, lack the interface's flags.
        if indices is None and weights is None and not hasattr(self.weightless, "has_gate"):
            return
        if indices is None or weights is None:
            raise TypeError("blockops: quantized experts need both top_k_index and top_k_weights")
        if indices.shape[:-1] != x.shape[:-1]:
            needed = f"[..., k], with the input's leading {list(x.shape[:-1])}"
            raise checks.bad_shape("QuantizedExperts", "top_k_index", indices, needed)
        checks.same_shape_and_device("QuantizedExperts", "top_k_weights", weights, "top_k_index", indices)

    def _on_the_op(self, x: Tensor, indices: Tensor, weights: Tensor, fused: dict[str, Any]) -> Tensor:
        down = self.down_proj
        in_fp8 = (
            self.activations == "fp8"
            # The first pass of reentrant checkpointing records no gradient, but must compute as the second does.
            and not self.training
            and issubclass(down.layer_class, FP4Linear)
            and not (torch.is_grad_enabled() and any(each.requires_grad for each in (x, weights, *fused["biases"])))
            and suits_kernels(x, down.in_features, down.out_features)
            and _are_at_least(indices.numel(), _least_fp8_picks() * self.num_experts)
        )
        return experts_mlp(x, indices, weights, **fused, fp8_activations=in_fp8)

    def _in_turn(self, x: Tensor, fused: dict[str, Any] | None) -> Tensor:
        everyone, shares = torch.arange(self.num_experts, device=x.device), x.unflatten(0, (self.num_experts, -1))
        if fused is None or not suits_kernels(x, self.down_proj.in_features, self.down_proj.out_features):
            return self._mlp(shares, everyone).flatten(0, 1)
        indices = everyone[:, None, None].expand(-1, shares.shape[1], 1)
        return self._on_the_op(shares, indices, torch.ones_like(indices, dtype=x.dtype), fused).flatten(0, 1)

    def _fused_arguments(self) -> dict[str, Any] | None:
        """Those of `experts_mlp`, if it computes what the children and the family's activation do."""
        activation = activation_of(self.weightless)
        if activation is None:
            return None
        gate, up, down = projections = [getattr(self, name) for name in ("gate_proj", "up_proj", "down_proj")]
        if not gate.layer_class is up.layer_class is down.layer_class or any(is_watched(each) for each in projections):
            return None
        lists = zip(
            ("weights", "scales", "global_scales"), zip(gate.stack, up.stack, down.stack, strict=True), strict=False
        )
        arguments = {name: list(tensors) for name, tensors in lists}
        return {**arguments, **activation, "biases": biases_of(self, self.form), "inverse_global_scale": True}

    def _mlp(self, rows: Tensor, owners: Tensor) -> Tensor:
        """The arguments are those of a `StackedLinear`."""
        form = self.form

        def projected(x: Tensor, parameter: str) -> Tensor:
            parts = [getattr(self, name)(x, owners) for name in form.parameters[parameter]]
            y = form.join(parts, -1) if len(parts) > 1 else parts[0]
            return biased(y, getattr(self, f"{parameter}_bias"), owners)

        if form.has_gate:
            hidden = _compat.apply_gate(self.weightless, projected(rows, "gate_up_proj"))
        else:
            hidden = self.weightless.act_fn(projected(rows, "up_proj"))
        return projected(hidden.to(rows.dtype), "down_proj")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}down_proj" in state_dict:
            # Under `strict=False` the experts would silently keep what they had.
            args[-1].append(f"{prefix}down_proj was given, but these experts are quantized: load, then quantize")
        if adapters := [key for key in state_dict if key.startswith(prefix) and "lora_" in key.removeprefix(prefix)]:
            args[-1].append(f"{adapters[0]} was given, but these experts are quantized, and take no adapter")
        super()._load_from_state_dict(state_dict, prefix, *args)
