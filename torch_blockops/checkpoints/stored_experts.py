"""Turns a checkpoint's quantized experts into our module, whether it holds each apart or all of them stacked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_blockops.checkpoints.expert_names import ExpertNames
from torch_blockops.checkpoints.layouts import BLOCKWISE_FP8, CALIBRATION_SUFFIXES, FileLayout
from torch_blockops.checkpoints.part import WHOLE, Part
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.stored_layers import checked_layer, layout_of, read_layer
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.experts import expert_matrices, quantized_experts
from torch_blockops.quantization.formats import FP8
from torch_blockops.reference.blocks import ceil_div
from torch_blockops.reference.fp8 import BLOCK

_LayerOf = Callable[[str, Tensor], QuantizedLinear]
_FP8_SCALES = "weight_scale_inv"


@dataclass(frozen=True)
class StoredExperts:
    name: str
    # The stock module, for its sizes.
    plain: torch.nn.Module
    # Each matrix or, if they are stacked, each parameter: its name in the files, and its layout.
    parts: dict[str, tuple[str, FileLayout]]
    are_stacked: bool
    # For each parameter, the key of its stacked FP8 scales, if they do not lie beside the codes.
    stray_scales: dict[str, str] = field(default_factory=dict)

    def keys(self) -> set[str]:
        """With those of the calibration that may lie beside stacked ones."""
        parts, own = self.parts.values(), set(self.stray_scales.values())
        if not self.are_stacked:
            return own | {f"{stored}.{each}" for stored, layout in parts for each in layout.suffixes.values()}
        own |= {layout.stacked_key(stored, each) for stored, layout in parts for each in layout.suffixes}
        return own | {f"{stored}_{each}" for stored, _ in parts for each in CALIBRATION_SUFFIXES}

    def read(self, shards: Shards, part: Part, device: torch.device) -> QuantizedExperts:
        """Return a module with some of the experts, and with the biases of `plain`."""
        kinds: set[str] = set()
        with shards.kept_open():
            layer_of = (self._stacked if self.are_stacked else self._apart)(shards, device)

            def of_one_kind(name: str, matrix: Tensor) -> QuantizedLinear:
                kinds.add(type(layer := layer_of(name, matrix)).__name__)
                if len(kinds) > 1:
                    raise ValueError(
                        f"{shards.folder} has the experts of {self.name} in several formats: {sorted(kinds)}"
                    )
                return layer

            return quantized_experts(self.name, self.plain, of_one_kind, part.of)

    def _apart(self, shards: Shards, device: torch.device) -> _LayerOf:
        scales: dict[str, tuple[str, Tensor]] = {}
        for parameter, key in self.stray_scales.items():
            found = _projections(shards, BLOCKWISE_FP8, {_FP8_SCALES: key}, self.plain, parameter)
            scales |= {projection: (key, stacks[_FP8_SCALES]) for projection, stacks in found.items()}

        def layer_of(name: str, matrix: Tensor) -> QuantizedLinear:
            (stored, layout), (index, projection) = self.parts[name], name.split(".")[-2:]
            if not scales:
                return read_layer(shards, layout, stored, name, matrix.shape, WHOLE, device)
            key, stack = scales[projection]
            tensors = {"weight": shards.mapped(f"{stored}.weight"), _FP8_SCALES: stack[int(index)]}
            places = {"weight": shards.describe(f"{stored}.weight"), _FP8_SCALES: shards.describe(key)}
            return checked_layer(layout, name, matrix.shape, tensors, places.__getitem__, WHOLE, device)

        return layer_of

    def _stacked(self, shards: Shards, device: torch.device) -> _LayerOf:
        found = {}
        for parameter, (stored, layout) in self.parts.items():
            keys = {buffer: layout.stacked_key(stored, buffer) for buffer in layout.suffixes}
            keys |= {_FP8_SCALES: self.stray_scales[parameter]} if self.stray_scales else {}
            places = {buffer: shards.describe(key) for buffer, key in keys.items()}
            for projection, stacks in _projections(shards, layout, keys, self.plain, parameter).items():
                found[projection] = layout, stacks, places

        def layer_of(name: str, matrix: Tensor) -> QuantizedLinear:
            index, projection = name.split(".")[-2:]
            layout, stacks, places = found[projection]
            tensors = {buffer: stack[int(index)] for buffer, stack in stacks.items()}
            return checked_layer(layout, name, matrix.shape, tensors, places.__getitem__, WHOLE, device)

        return layer_of


def find_experts(
    shards: Shards,
    layouts: Sequence[FileLayout],
    owners: dict[str, set[str]],
    name: str,
    plain: torch.nn.Module,
    names: ExpertNames,
) -> StoredExperts | None:
    """Return None if the files do not hold these experts quantized. `owners` is from `quantized_owners`."""
    parts, stray = {}, _stray_scales(shards, names) if BLOCKWISE_FP8 in layouts else {}
    if apart := names.apart(owners):
        count = len(plain.get_parameter("down_proj"))
        if (beyond := f"{apart[0]}.{count}.{apart[1]['down_proj']}") in owners:
            raise ValueError(f"{shards.folder} has {beyond}, but its config.json describes only {count} experts")
        for matrix, _ in expert_matrices(name, plain):
            index, projection = matrix.split(".")[-2:]
            if (stored := f"{apart[0]}.{index}.{apart[1][projection]}") not in owners:
                raise ValueError(f"{shards.folder} has other experts quantized, but no quantized {stored}")
            if "bias" in owners[stored]:
                raise ValueError(f"{shards.describe(f'{stored}.bias')} cannot be read; the biases must be stacked")
            if stray and _FP8_SCALES in owners[stored]:
                raise ValueError(f"{shards.folder} has scales for {stored} both beside it and in {min(stray.values())}")
            held = owners[stored] | {_FP8_SCALES} if stray else owners[stored]
            parts[matrix] = stored, layout_of(shards, layouts, stored, held)
        return StoredExperts(name, plain, parts, False, stray)
    for parameter, candidates in names.parameters.items():
        for stored in candidates:
            keys = [[layout.stacked_key(stored, buffer) for buffer in layout.suffixes] for layout in layouts]
            if whole := [layout for layout, each in zip(layouts, keys, strict=True) if all(k in shards for k in each)]:
                parts[parameter] = stored, max(whole, key=lambda layout: len(layout.suffixes))
            elif stray and stored in shards and shards.holds_codes(stored):
                parts[parameter] = stored, BLOCKWISE_FP8
            elif begun := [each for each in keys if any(k in shards and shards.holds_codes(k) for k in each)]:
                raise ValueError(f"{shards.folder} has no tensor {next(k for k in begun[0] if k not in shards)}")
    if parts and (plain_ones := names.parameters.keys() - parts.keys()):
        raise ValueError(f"{shards.folder} has {name} quantized, but for its {min(plain_ones)}, which cannot be read")
    return StoredExperts(name, plain, parts, True, stray) if parts else None


def _stray_scales(shards: Shards, names: ExpertNames) -> dict[str, str]:
    """`save_pretrained` gives FP8 codes the family's names, but may leave their scales as the model holds them."""
    found = {
        parameter: key
        for parameter, candidates in names.parameters.items()
        for stored in candidates
        if stored not in shards and (key := BLOCKWISE_FP8.stacked_key(stored, _FP8_SCALES)) in shards
    }
    return found if found.keys() == names.parameters.keys() else {}


def _projections(
    shards: Shards, layout: FileLayout, keys: dict[str, str], plain: torch.nn.Module, parameter: str
) -> dict[str, dict[str, Tensor]]:
    """For each projection in a stacked parameter, its tensors, with a first dimension for the experts."""
    form, weight = ExpertForm.of(plain), plain.get_parameter(parameter)
    projections = form.parameters[parameter]
    count, outputs, inputs = (weight.mT if form.is_transposed else weight).shape
    of_codes = next(iter(layout.suffixes))
    codes = shards.shapes[keys[of_codes]] if of_codes in keys else ()
    # Files follow the model, unless the shape shows otherwise. Where half of K is N, FP4 codes fit both ways.
    fits = [len(codes) == 3 and codes[dim] == outputs for dim in (1, 2)]
    is_transposed = fits[1] and (form.is_transposed or not fits[0])
    result: dict[str, dict[str, Tensor]] = {projection: {} for projection in projections}
    for buffer, key in keys.items():
        tensor, is_scale = shards.mapped(key), buffer != of_codes
        tensor = tensor.flatten(2) if layout.has_block_dimension and tensor.ndim == 4 else tensor
        oriented = tensor.mT if is_transposed and tensor.ndim == 3 else tensor
        # Two blocks have as many scales as two projections.
        is_grid = layout.format is FP8 and oriented.shape == (count, ceil_div(outputs, BLOCK), ceil_div(inputs, BLOCK))
        if is_scale and is_grid and outputs <= BLOCK:
            pieces = dict.fromkeys(projections, oriented)
        elif is_scale and not is_grid and tensor.numel() in (1, count, count * len(projections)):
            # One scale for all, for each expert, or for each of its projections.
            table = tensor.reshape(1 if tensor.numel() == 1 else count, -1).expand(count, len(projections))
            pieces = dict(zip(projections, table.unbind(1), strict=True))
        elif tensor.ndim == 3 and len(tensor) == count:
            tensor = oriented
            is_by_block = layout.format is FP8 and tensor.shape[1] != outputs and is_scale
            if is_by_block and len(projections) > 1 and (form.is_interleaved or outputs % (2 * BLOCK)):
                raise ValueError(f"{shards.describe(key)} has blocks that lie across gate and up, which cannot be read")
            if tensor.shape[1] % len(projections):
                raise ValueError(f"{shards.describe(key)} has shape {list(shards.shapes[key])}, which has no halves")
            pieces = form.split(parameter, tensor)
        else:
            raise ValueError(f"{shards.describe(key)} has shape {list(shards.shapes[key])}, for {count} experts")
        for projection, piece in pieces.items():
            result[projection][buffer] = piece
    return result
