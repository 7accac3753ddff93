"""The layout in which we write a model's quantized tensors, for `save_pretrained` and the command alike."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints import split_experts
from torch_blockops.checkpoints.expert_names import expert_names
from torch_blockops.checkpoints.layouts import BLOCKWISE_FP8, GPT_OSS, PACKED, PLAIN_FP8, FileLayout
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.quantization.experts import is_stacked_experts
from torch_blockops.quantization.formats import FP8, MXFP4, Format


class Writing:
    """`formats` has each module that is quantized, or is about to be: a linear layer, or stacked experts."""

    def __init__(self, model: Any, formats: dict[str, Format]) -> None:
        self.model, self.formats = model, formats
        modules = {name: _as_stock(module) for name, module in model.named_modules(remove_duplicate=False)}
        mixtures = {name: module for name, module in modules.items() if is_stacked_experts(module)}
        # The stock modules of the quantized experts, and the names of the others.
        self.experts = {name: module for name, module in mixtures.items() if name in formats}
        self.plain_experts = [name for name in mixtures if name not in formats]
        self.names = expert_names(model, self.experts)
        kinds = set(formats.values())
        if kinds == {MXFP4} and model.config.model_type == "gpt_oss" and formats.keys() == mixtures.keys():
            self.method = "mxfp4"
        else:
            self.method = "fp8" if kinds == {FP8} else "compressed-tensors"
        self._splits_plain_experts = self.method == "compressed-tensors" and bool(split_experts.modules_in(model))

    def layout(self, name: str) -> FileLayout:
        if self.method != "compressed-tensors":
            return BLOCKWISE_FP8 if self.method == "fp8" else GPT_OSS
        return PACKED.get(f"{self.formats[name].name}-pack-quantized", PLAIN_FP8)

    def of_layer(self, name: str, stored: str, buffers: dict[str, Tensor]) -> dict[str, Tensor]:
        """`name` is the module's, and `stored` that of the layer, or of one expert's matrix, in the files."""
        return {f"{stored}.{self.layout(name).suffixes[buffer]}": tensor for buffer, tensor in buffers.items()}

    def of_experts(
        self, name: str, parameter: str, owner: str, projections: dict[str, dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Copies on the CPU of the stacked buffers of a parameter's projections, under the module's name `owner`."""
        form, tensors = ExpertForm.of(self.experts[name]), dict[str, Tensor]()
        if self.method == "mxfp4":
            for position, buffer in enumerate(GPT_OSS.suffixes):
                joined = form.join([projections[each][buffer].cpu() for each in form.parameters[parameter]], -2)
                key = GPT_OSS.stacked_key(f"{owner}.{parameter}", buffer)
                tensors[key] = joined if position else joined.unflatten(-1, (-1, MXFP4.width_multiple // 2))
            return tensors
        for projection in form.parameters[parameter]:
            for index in range(len(self.experts[name].get_parameter(parameter))):
                buffers = {key: each[index].to("cpu", copy=True) for key, each in projections[projection].items()}
                tensors |= self.of_layer(name, f"{owner}.{index}.{self.names[name].projections[projection]}", buffers)
        return tensors

    def of_plain(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        return split_experts.split(key, tensor) if self._splits_plain_experts else {key: tensor}

    def changes_state(self) -> bool:
        is_renamed = any(self.layout(name) is PLAIN_FP8 for name in self.formats)
        return is_renamed or bool(self.experts) or self._splits_plain_experts

    def of_state(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The state dict of a quantized model, in which `save_pretrained` has only the family's renaming left to do."""
        state, written = dict(state), dict[str, Tensor]()

        def taken(prefix: str, buffers: Iterable[str]) -> dict[str, Tensor]:
            return {buffer: state.pop(f"{prefix}.{buffer}") for buffer in buffers if f"{prefix}.{buffer}" in state}

        for name, format in self.formats.items():
            buffers = format.layer._weight_buffers
            if name not in self.experts:
                written |= self.of_layer(name, name, taken(name, buffers))
                continue
            for parameter, projections in ExpertForm.of(self.experts[name]).parameters.items():
                stacks = {projection: taken(f"{name}.{projection}", buffers) for projection in projections}
                written |= self.of_experts(name, parameter, name, stacks)
        return written | {key: each for item in state.items() for key, each in self.of_plain(*item).items()}


def _as_stock(module: torch.nn.Module) -> torch.nn.Module:
    return module.weightless if isinstance(module, QuantizedExperts) else module
