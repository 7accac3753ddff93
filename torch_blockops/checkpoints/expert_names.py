"""What a family's files call its experts, whether they hold each apart or all of them stacked."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from torch_blockops._compat import with_children
from torch_blockops.checkpoints._compat import as_published
from torch_blockops.nn.expert_form import ExpertForm
from torch_blockops.nn.experts import QuantizedExperts


@dataclass(frozen=True)
class ExpertNames:
    # What files may call the module. The family's own name for it is the first.
    owners: tuple[str, ...]
    # Each projection's name in files that hold the experts apart.
    projections: dict[str, str]
    # For each stacked parameter, the keys that it may have. The family's own is the first.
    parameters: dict[str, tuple[str, ...]]
    # Whether `from_pretrained` stacks experts that the files hold apart.
    are_stacked_on_loading: bool
    # Whether it transposes stacked ones whose shape is not the model's, as for Qwen3-VL.
    may_be_transposed: bool

    def apart(self, held: Collection[str]) -> tuple[str, dict[str, str]] | None:
        """The module's and the projections' names, if `held`, the owners of a checkpoint's tensors, has them apart."""
        for owner in self.owners:
            for projections in (self.projections, {name: name for name in self.projections}):
                if any(f"{owner}.{index}.{each}" in held for index in (0, 1) for each in projections.values()):
                    return owner, projections
        return None


def expert_names(model: Any, names: Collection[str]) -> dict[str, ExpertNames]:
    """For the modules of experts with these names, but for those that the family's files hold in another way."""
    plain = _with_plain_experts(model) if names else model
    forms = {name: ExpertForm.of(plain.get_submodule(name)) for name in names}
    # Each value is its own, so that it shows where in the files a matrix went.
    markers = {
        f"{name}.{parameter}": torch.arange(32.0, device="cpu").view(2, 4, 4)
        for name, form in forms.items()
        for parameter in form.parameters
    }
    markers = {key: marker + 32 * index for index, (key, marker) in enumerate(markers.items())}
    # No conversion takes this for a weight, so it is only renamed.
    probed = [f"{name}.0.{each}" for name, form in forms.items() for each in ("", *form.projections)]
    probes = {f"{each.rstrip('.')}.probe": torch.full((), -1.0 - at, device="cpu") for at, each in enumerate(probed)}
    try:
        published = as_published(plain, markers | probes)
    # A conversion that needs the real sizes is none that we could follow.
    except Exception:
        return {}
    keys = {_content(tensor): key for key, tensor in published.items()}
    found = {name: _names(model, name, form, markers | probes, keys) for name, form in forms.items()}
    return {name: each for name, each in found.items() if each}


def _names(
    model: Any, name: str, form: ExpertForm, markers: dict[str, torch.Tensor], keys: dict[Any, str]
) -> ExpertNames | None:
    owner = keys[_content(markers[f"{name}.0.probe"])].removesuffix(".0.probe")
    owners = tuple(dict.fromkeys((owner, name, name.removeprefix(f"{model.base_model_prefix}."))))
    projections, parameters, may_be_transposed = {}, {}, False
    for parameter in form.parameters:
        marker, usual = markers[f"{name}.{parameter}"], [f"{each}.{parameter}" for each in owners]
        may_be_transposed |= _content(marker.mT) in keys
        stacked = keys.get(_content(marker)) or keys.get(_content(marker.mT))
        parameters[parameter] = tuple(dict.fromkeys([stacked, *usual] if stacked else usual))
        for projection, matrix in () if stacked else form.matrices(parameter, marker[0]).items():
            key = keys.get(_content(matrix), "")
            if not (key.startswith(f"{owner}.0.") and key.endswith(".weight")):
                return None
            projections[projection] = key.removeprefix(f"{owner}.0.").removesuffix(".weight")
    # Where the files stack them, `save_pretrained` still renames a projection as it would a dense layer's.
    renamed = {each: keys[_content(markers[f"{name}.0.{each}.probe"])].split(".")[-2] for each in form.projections}
    named = renamed | projections
    return ExpertNames(owners, named, parameters, bool(projections), may_be_transposed)


def _content(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), *tensor.flatten().tolist()


def _with_plain_experts(module: torch.nn.Module) -> Any:
    """Some conversions look up the shape of the model's parameter."""
    if isinstance(module, QuantizedExperts):
        return module.weightless
    return with_children(module, {name: _with_plain_experts(child) for name, child in module.named_children()})
