"""One step: the model's own forward on the last tokens, and the choice of the next.

The forward runs on a shallow twin of the model, which has fused layers in place of its own. So the model is never
changed, and other threads may call it meanwhile.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.generation import fingerprint
from torch_blockops.generation.choice import Chooser
from torch_blockops.generation.fused_layer import FusedHead, FusedLayer
from torch_blockops.generation.kv_cache import KVCache, capacity_for
from torch_blockops.generation.plan import Plan
from torch_blockops.generation.workspace import Workspace


def _twin(module: Module, path: Sequence[str], **children: Module) -> Module:
    """A module that shares everything with this one but the given children of its descendant at `path`."""
    if path:
        children = {path[0]: _twin(module.get_submodule(path[0]), path[1:], **children)}
    return _compat.with_children(module, children)


class _AngleTable(Module):
    """Looks up what the model's rotary embedding gives for each position: one launch, where computing takes ten."""

    def __init__(self, rotary: Any, like: Tensor, size: int, workspace: Workspace) -> None:
        super().__init__()
        positions = torch.arange(size, device=like.device)[None]
        self._tables = {}
        # A model with several kinds of layer names the kind in each call.
        for kind in sorted(rotary.rope_type) if isinstance(rotary.rope_type, dict) else [None]:
            angles = torch.cat(rotary(like, positions, kind) if kind else rotary(like, positions), -1)[0]
            self._tables[kind] = workspace.tensor(("angles", kind), angles.shape, angles.dtype).copy_(angles)

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Sequence[Tensor]:
        return F.embedding(position_ids, self._tables[layer_type]).chunk(2, -1)


class Step:
    def __init__(self, model: Any, plan: Plan, chooser: Chooser, spare_slots: int, workspace: Workspace) -> None:
        """Take over from the prefill, which has filled the plan's cache."""
        self._model, self._plan, self._chooser, self._workspace = model, plan, chooser, workspace
        self._length = plan.cache.get_seq_length()
        self._last_length = self._length + plan.most_tokens - 1
        capacity = capacity_for(self._length, self._last_length)
        self.cache = KVCache(plan.cache, capacity, spare_slots, workspace, consumes=not plan.keeps_cache)
        batch = chooser.tokens.shape[0]
        # The lengths and the positions, which one launch advances.
        self._counters = workspace.tensor("counters", (2, batch), torch.int64)
        self._counters[0].fill_(self._length)
        self._counters[1].copy_(plan.next_positions)
        self._starts = None
        if plan.starts is not None:
            self._starts = workspace.tensor("starts", (batch,), torch.int64).copy_(plan.starts)
        self._fingerprint = fingerprint.of(model.config, plan.modules)
        self._bind()

    def _bind(self) -> None:
        model, plan, workspace = self._model, self._plan, self._workspace
        decoder = model.get_submodule(plan.decoder)
        layers = [
            FusedLayer(layer, wiring, (keys, values, self._counters[0], self._starts))
            for (layer, wiring), (keys, values) in zip(plan.layers, self.cache.layers, strict=True)
        ]
        angles = _AngleTable(decoder.rotary_emb, self.cache.layers[0][0], self.cache.capacity, workspace)
        parts = {"layers": torch.nn.ModuleList(layers), "rotary_emb": angles, "norm": torch.nn.Identity()}
        twin = _twin(model, plan.decoder.split("."), **parts)
        self._twin = _twin(twin, (), lm_head=FusedHead(decoder.norm, model.lm_head))
        if workspace.graph is not None:
            workspace.graph.select((self._fingerprint, plan.choice.in_graph, workspace.layout()))

    def take(self) -> None:
        if self._length == self.cache.capacity:
            del self._twin  # It would keep all the smaller caches alive.
            self.cache.grow(capacity_for(self._length, self._last_length))
            self._bind()
        self._chooser.prepare()
        if self._workspace.graph is None:
            self._launch()
        else:
            self._workspace.graph.run(self._launch)
        self._length += 1

    def _launch(self) -> None:
        tokens = self._chooser.tokens
        outputs = self._twin(
            input_ids=tokens,
            position_ids=self._counters[1, :, None],
            # A model takes a mask of four dimensions as ready made. The fused layers do not read it.
            attention_mask=tokens[:, None, None],
            use_cache=False,
            output_hidden_states=False,
            output_attentions=False,
            return_dict=True,
        )
        self._chooser.choose(outputs.logits[:, -1])
        self._counters.add_(1)
