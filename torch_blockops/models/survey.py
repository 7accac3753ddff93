"""Decides for each module of a model what `patch` does with it, and changes nothing."""

import collections
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.models import stock_experts
from torch_blockops.models.recognition import attentions
from torch_blockops.models.recognition.gates import ACTIVATIONS
from torch_blockops.models.recognition.norms import NORMS, NOT_A_NORM
from torch_blockops.models.recognition.rewiring import NOTHING_TO_FUSE, REWIRINGS
from torch_blockops.tracing.tracer import stock_class

# These libraries' modules are single ops, containers or wrappers. There is nothing in them to fuse.
_PRIMITIVE = "torch.", "torch_blockops.", "peft.", "transformers.activations", "transformers.pytorch_utils"
# Their classes are made for one module, and are found again by their place among its bases.
_MADE_ON_THE_FLY = "torch.distributed", "torch.nn.utils.parametrize", "torch.jit", "torch.fx", "torch._dynamo"


class Verdict(NamedTuple):
    module: Module
    # The kind of subclass that it gets, and our ops in it. Or else None, and why it is left.
    kind: str | None
    text: str
    note: attentions.Note | None = None

    @property
    def runs_our_ops(self) -> bool:
        """The subclass for RoPE's tables only vouches for what the stock code returns."""
        return self.kind not in (None, "tables")

    def __str__(self) -> str:
        return f"{type(self.module).__name__}: {'runs' if self.runs_our_ops else 'left, since'} {self.text}"


def can_have_subclass(cls: type) -> bool:
    is_made = any(base.__module__.startswith(_MADE_ON_THE_FLY) for base in cls.__mro__)
    return not is_made and not hasattr(cls, "_blockops_stock")


def is_whole_model(module: Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def survey(model: Module) -> list[Verdict]:
    notes: dict[Module, Any] = {}
    for owner in reversed(list(model.modules())):
        if _may_own_layers(owner, notes):
            notes = attentions.notes_in(owner) | notes
    return list(_verdicts(model, notes))


def _may_own_layers(module: Module, notes: dict[Module, Any]) -> bool:
    stacks = [each for each in module.children() if isinstance(each, torch.nn.ModuleList)]
    return any(
        len(stack)
        and not any(each in notes for each in stack.modules())
        and next(stack[0].children(), None) is not None
        for stack in stacks
    )


def _verdicts(model: Module, notes: dict[Module, Any]) -> Iterator[Verdict]:
    rotaries = {note[2] for note in notes.values() if not isinstance(note, str)}
    for module in model.modules():
        cls = stock_class(module)
        is_primitive = cls.__module__.startswith(_PRIMITIVE) and cls is not torch.nn.RMSNorm
        if is_primitive or is_whole_model(module):
            continue
        if not can_have_subclass(cls):
            yield Verdict(module, None, "another library has given it a class of its own")
        elif module in rotaries:
            yield Verdict(module, "tables", "it makes RoPE's tables")
        elif module in notes:
            yield _of_attention(module, notes[module])
        elif verdict := _of_other(module):
            yield verdict


def _of_attention(module: Module, note: attentions.Note | str) -> Verdict:
    if isinstance(note, str):
        return Verdict(module, None, note)
    twin = _compat.with_children(module, {})
    vars(twin)[attentions.NOTE] = note
    finding = attentions.ATTENTIONS.learn(twin)
    if not finding.result:
        return Verdict(module, None, finding.reason)
    for name in finding.result.norms:
        if isinstance(child := getattr(module, name, None), Module):
            NORMS.learn(child)
    op = "qk_norm_rope" if finding.result.joins_norms(module) else "apply_rope_table"
    return Verdict(module, "attention", op, note)


def _of_other(module: Module) -> Verdict | None:
    has_children = next(module.children(), None) is not None
    norm = NORMS.learn(module)
    if norm.result:
        return Verdict(module, "norm", "rms_norm")
    if not has_children and ACTIVATIONS.of(module):
        return None
    if any(each.ndim > 2 for each in module.parameters(recurse=False)):
        reason = stock_experts.obstacle(module)
        return Verdict(module, None, reason) if reason else Verdict(module, "experts", "experts_mlp")
    rewiring = REWIRINGS.learn(module)
    if rewiring.result:
        ops = rewiring.result.ops_in(module)
        return Verdict(module, "rewired", " and ".join(ops)) if ops else Verdict(module, None, NOTHING_TO_FUSE)
    if has_children:
        return Verdict(module, None, rewiring.reason)
    return Verdict(module, None, "it computes none of our ops" if norm.reason == NOT_A_NORM else norm.reason)


def summary(verdicts: list[Verdict]) -> dict[str, int]:
    """What is replaced comes first."""
    return dict(collections.Counter(map(str, sorted(verdicts, key=lambda each: not each.runs_our_ops))))
