from typing import Any

import torch
from torch import Tensor

from torch_blockops.nn import _compat
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.stacked_linear import StackedLinear


class QuantizedExperts(torch.nn.Module):
    """Takes the place of a `transformers` module of stacked experts, and is called as that is.

    Its children `gate_proj`, `up_proj` and `down_proj` hold the weights, and the biases keep their names. Inputs are
    not quantized. `weightless` is the stock module on the meta device, which has the family's activation.
    """

    down_proj: StackedLinear

    def __init__(self, weightless: torch.nn.Module, projections: dict[str, StackedLinear]) -> None:
        super().__init__()
        # In a tuple, it does not become a child.
        self._weightless = (weightless,)
        for name in self.form.projections:
            self.add_module(name, projections[name])
        for name in self.form.parameters:
            self.register_parameter(f"{name}_bias", None)
        self.num_experts = self.down_proj.count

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
        device = "cuda" if hidden_states.is_cuda else "cpu"
        x = hidden_states.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else hidden_states
        if top_k_index is None or top_k_weights is None:
            everyone = torch.arange(self.num_experts, device=x.device)[:, None]
            return self._mlp(x.unflatten(0, (self.num_experts, -1)), everyone, None, None).flatten(0, 1)
        # Under expert parallelism, the index of another process's expert is out of range.
        is_absent = (top_k_index < 0) | (top_k_index >= self.num_experts)
        outputs = self._routed(x, top_k_index.masked_fill(is_absent, self.num_experts))
        weighted = outputs.masked_fill(is_absent[..., None], 0) * top_k_weights.masked_fill(is_absent, 0)[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    def _routed(self, x: Tensor, index: Tensor) -> Tensor:
        """Return [tokens, k, hidden], the output of each expert that a token picked."""
        experts, k, last = index.flatten(), index.shape[1], self.num_experts - 1
        if self._decodes_each_pick(x, len(experts)):
            chosen = experts.clamp(max=last)
            outputs = self._mlp(x.repeat_interleave(k, 0)[:, None], chosen[:, None], chosen, None)[:, 0]
        else:
            experts, order = experts.sort(stable=True)
            ends = torch.searchsorted(experts, torch.arange(last + 1, device=x.device), right=True, out_int32=True)
            outputs = self._mlp(x[order // k], experts.clamp(max=last), None, ends)[order.argsort()]
        return outputs.unflatten(0, index.shape)

    def _decodes_each_pick(self, x: Tensor, picks: int) -> bool:
        # A grouped product needs rows of whole 16 bytes, and on some GPUs waits for the host, which a graph cannot.
        is_aligned = self.down_proj.in_features % 8 == 0 and self.down_proj.out_features % 8 == 0
        is_captured = x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
        return picks <= self.num_experts or is_captured or not is_aligned

    def _mlp(self, rows: Tensor, owners: Tensor, chosen: Tensor | None, ends: Tensor | None) -> Tensor:
        """`owners` has each row's expert."""
        form = self.form

        def projected(x: Tensor, parameter: str) -> Tensor:
            parts = [getattr(self, name)(x, chosen, ends) for name in form.parameters[parameter]]
            y, bias = form.join(parts, -1) if len(parts) > 1 else parts[0], getattr(self, f"{parameter}_bias")
            return y if bias is None else y + bias[owners].to(y.dtype)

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
