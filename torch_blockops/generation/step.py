"""One step: the model's traced forward on the last tokens, and the choice of the next.

The model is never changed, so other threads may call it meanwhile.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_blockops.generation import longrope
from torch_blockops.generation.choice import Chooser
from torch_blockops.generation.kv_cache import KVCache, capacity_for
from torch_blockops.generation.launches import State
from torch_blockops.generation.plan import Plan
from torch_blockops.generation.program import AngleTable
from torch_blockops.generation.recurrent import RecurrentStates
from torch_blockops.generation.workspace import Workspace
from torch_blockops.models.recognition.rotations import filled


class Step:
    def __init__(self, model: Any, plan: Plan, chooser: Chooser, spare_slots: int, workspace: Workspace) -> None:
        """Take over from the prefill, which has filled the plan's cache."""
        self._model, self._plan, self._chooser, self._workspace = model, plan, chooser, workspace
        layers = {index: plan.cache.layers[index] for index in plan.program.windows}
        self._length = next(iter(layers.values())).get_seq_length()
        self._last_length = self._length + plan.most_tokens - 1
        capacity = capacity_for(self._length, self._last_length)
        self._cache = KVCache(layers, capacity, spare_slots, workspace, consumes=not plan.keeps_cache)
        self._recurrent = RecurrentStates(plan.cache, plan.program.recurrent, workspace)
        batch, rows = chooser.tokens.shape[0], plan.next_positions.shape[:-1]
        # The lengths and the positions, which one launch advances.
        self._counters = workspace.tensor("counters", (1 + math.prod(rows), batch), torch.int64)
        self._counters[0].fill_(self._length)
        self._positions = self._counters[1:].view(*rows, batch, 1)
        self._positions[..., 0].copy_(plan.next_positions)
        self._starts = None
        if plan.starts is not None:
            self._starts = workspace.tensor("starts", (batch,), torch.int64).copy_(plan.starts)
        self._bind()

    def _bind(self) -> None:
        plan, workspace = self._plan, self._workspace
        angles = [self._angles(*each) for each in enumerate(plan.program.angles)]
        self._state = State(self._cache.layers, self._counters[0], self._starts, self._recurrent.cache, angles)
        if workspace.graph is not None:
            workspace.graph.select((plan.program, plan.choice.in_graph, workspace.layout()))

    def _angles(self, index: int, table: AngleTable) -> Tensor:
        like = torch.empty(0, dtype=table.dtype, device=self._plan.device)
        rotary, positions = table.find(self._model), torch.arange(self._cache.capacity, device=like.device)[None]
        args, kwargs = filled(table.call, (like, longrope.on_the_side_of(self._plan.next_positions, rotary, positions)))
        angles = torch.cat(rotary(*args, **kwargs), -1)[0]
        return self._workspace.tensor(("angles", index), angles.shape, angles.dtype).copy_(angles)

    def take(self) -> None:
        if self._length == self._cache.capacity:
            self._cache.grow(capacity_for(self._length, self._last_length))
            self._bind()
        self._chooser.prepare()
        if self._workspace.graph is None:
            self._launch()
        else:
            self._workspace.graph.run(self._launch)
        self._length += 1

    def _launch(self) -> None:
        logits = self._plan.program.run(self._model, self._state, self._chooser.tokens, self._positions)
        self._chooser.choose(logits[:, -1])
        self._counters.add_(1)

    def hand_back(self, count: int) -> None:
        """Put the first `count` new tokens in the plan's cache. A recurrent state must have taken no more."""
        self._cache.hand_back(count)
        self._recurrent.hand_back(count)
