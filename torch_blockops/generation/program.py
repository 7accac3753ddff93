"""A model's step as one Python function. It is kept beside the model for as long as the model stays what it was."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.generation import fingerprint, fusing, launches, longrope, mixtures, model_checks
from torch_blockops.generation.attention_calls import Padding
from torch_blockops.generation.examples import Examples
from torch_blockops.generation.refusal import RefusedError
from torch_blockops.generation.stand_ins import CacheStandIn, Unknown
from torch_blockops.generation.step_tracer import StepTracer
from torch_blockops.models.recognition.rotations import Call
from torch_blockops.tracing.graph import Node, Source, Untraceable

_MOST_KEPT = 8
# For each child that a step reaches, the same of its children, or None if it may reach them all.
_Reach = dict[str, Any] | None


class Signature(NamedTuple):
    """How the stock loop would call the model for one token."""

    device: torch.device
    # Their shape, less the last dimension. Multimodal positions have several rows for each sequence.
    positions: tuple[int, ...]
    batch: int
    cache_name: str
    cache_layers: tuple[type, ...]
    constants: tuple[tuple[str, Any], ...]
    unknown: tuple[str, ...]


class AngleTable(NamedTuple):
    """A rotary module, whose results are computed once for all positions."""

    find: Callable[[Module], Module]
    call: Call
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Program:
    """It refers to no module."""

    run: Callable[[Module, launches.State, Tensor, Tensor], Tensor]
    # By the cache's layer.
    windows: dict[int, int | None]
    # By the cache's layer, whether its step is one op of ours.
    recurrent: dict[int, bool]
    angles: Sequence[AngleTable]
    # The size and the dtype of each kind of head.
    heads: set[tuple[int, torch.dtype]]


class _Kept(NamedTuple):
    reach: _Reach
    read_names: set[str]
    fingerprint: Hashable
    holds: Callable[[Any], bool]
    # Or why there is none.
    program: Program | str


_KEPT: weakref.WeakKeyDictionary[Module, dict[Signature, _Kept]] = weakref.WeakKeyDictionary()


def program_of(model: Any, signature: Signature, cache: Any) -> Program:
    kept = _KEPT.setdefault(model, {})
    last = kept.pop(signature, None)
    try:
        if (
            last is None
            or last.fingerprint != _check(model, last.reach, last.read_names, signature)
            or not last.holds(model)
        ):
            last = _trace(model, signature, cache)
    finally:
        if last is not None:
            kept[signature] = last
    for each in list(kept)[:-_MOST_KEPT]:
        kept.pop(each, None)
    if isinstance(last.program, str):
        raise RefusedError(last.program)
    return last.program


def _check(model: Any, reach: _Reach, read_names: set[str], signature: Signature) -> Hashable:
    """Refuse hooks and the like, which come and go, and return the fingerprint of the rest."""
    entered: list[Module] = []
    called: list[Module] = []
    pending = [(model, reach)]
    for module, below in pending:
        (called if below is None else entered).append(module)
        for name, child in _compat.members(module)[2].items():
            if child is not None and (below is None or name in below):
                pending.append((child, None if below is None else below[name]))
    model_checks.check_modules(entered + called, signature.device)
    # LongRoPE replaces its tensors as it runs, and no step reads them.
    called = [each for each in called if not longrope.is_used_by(each)]
    return fingerprint.of(model.config, entered, read_names, called)


def _reach(module: Module, tracer: StepTracer) -> _Reach:
    if module in tracer.called:
        return None
    children = _compat.members(module)[2].items()
    return {name: _reach(each, tracer) for name, each in children if each in tracer.entered or each in tracer.called}


def _trace(model: Any, signature: Signature, cache: Any) -> _Kept:
    program: Program | str
    with _compat.disable_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        tracer = StepTracer(Examples(signature.device), cache)
        try:
            program = _program(model, signature, tracer)
        except Untraceable as refusal:
            program = str(refusal)
    try:
        reach, names = _reach(model, tracer), tracer.read_names
        return _Kept(reach, names, _check(model, reach, names, signature), tracer.facts.test(), program)
    finally:
        # The tracer and its stand-ins refer to each other, which would keep the model alive until a collection.
        vars(tracer).clear()


def _program(model: Any, signature: Signature, tracer: StepTracer) -> Program:
    tokens, positions = (
        tracer.input(name, tracer.examples.tensor((*shape, 1), torch.int64))
        for name, shape in (("tokens", (signature.batch,)), ("positions", signature.positions))
    )
    inputs = dict(signature.constants) | {name: Unknown(name) for name in signature.unknown}
    inputs |= {"input_ids": tokens, "position_ids": positions, "attention_mask": Padding()}
    logits = tracer.logits(model, inputs | {signature.cache_name: CacheStandIn(tracer)})
    queries = [node.args[2].example for node in tracer.nodes if node.target is launches.attend]
    angles = _look_up_angles(tracer, positions.node_)
    mixtures.fuse_sums(tracer.nodes, logits, tracer.mixed, tracer.writers)
    lines = tracer.facts.lines(fusing.fused(tracer.nodes, logits, tracer.writers), logits)
    run = tracer.facts.function("self, state, tokens, positions", lines)
    return Program(run, tracer.windows, tracer.recurrent, angles, {(q.shape[-1], q.dtype) for q in queries})


def _look_up_angles(tracer: StepTracer, positions: Node) -> list[AngleTable]:
    angles: list[AngleTable] = []
    for node, (tables, call) in tracer.tables.items():
        results = node.example if type(node.example) is tuple else ()
        is_pair = len(results) == 2 and len({(each.shape, each.dtype) for each in results}) == 1
        is_of_positions = node.inputs[1:] == [positions] and positions.example.ndim == 2
        if tables.is_by_position and is_pair and is_of_positions and results[0].shape[:-1] == positions.example.shape:
            find = Source().function("self", [f"return {node.target}"])
            angles.append(AngleTable(find, call, node.inputs[0].example.dtype))
            node.kind, node.target, node.kwargs = "function", launches.look_up_angles, {}
            node.args = tracer.state, len(angles) - 1, positions
        else:
            model_checks.check_rope(node.held)
    return angles
