"""Fuses a step's trace. A layer like Llama's becomes five launches, and what fits no rule stays as it was traced."""

import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch_blockops import _compat
from torch_blockops.generation import launches
from torch_blockops.models import fusions
from torch_blockops.models.recognition.gates import Gate, gate_at
from torch_blockops.models.recognition.norms import Norm, known_norm
from torch_blockops.models.recognition.rotations import Rotation
from torch_blockops.tracing.algebra import arguments
from torch_blockops.tracing.graph import Node, users_of

_MOST_WEIGHTS = 3


def _become(node: Node, function: Any, *args: Any, **kwargs: Any) -> None:
    node.kind, node.target, node.args, node.kwargs, node.held = "function", function, args, kwargs, None


def _is_projection(node: Node | None) -> bool:
    return node is not None and node.kind == "module" and len(node.args) == 1 and hasattr(node.held, "in_features")


def _are_alike(first: Node, second: Node) -> bool:
    return (first.example.shape, first.example.dtype) == (second.example.shape, second.example.dtype)


class _Fuser:
    def __init__(self, nodes: list[Node], result: Node, writers: Collection[Node]) -> None:
        self._nodes, self._users = nodes, users_of(nodes, result)
        # A step may move only among the nodes between two writes.
        self._spans = dict(zip(nodes, itertools.accumulate(node in writers for node in nodes), strict=True))
        self._added: dict[Node, list[Node]] = {node: [] for node in nodes}
        self._gone: set[Node] = set()

    def fused(self) -> list[Node]:
        gates = {node: gate for node in self._nodes if (gate := self._gate_at(node))}
        for node in self._nodes:
            if node.target is launches.attend:
                self._fuse_heads(node)
        by_gate = {gate.gate: node for node, gate in gates.items()}
        unfused = set(gates)
        for node in self._nodes:
            group: Any = [user for user in self._users[node] if _is_projection(user)]
            parts = [group] if len(group) <= _MOST_WEIGHTS else [group[:2], group[2:]]
            # An MLP whose first products are not ours stays as it is, to its end.
            if group and node not in unfused and all(self._can_join(node, part) for part in parts):
                takes_norm = self._users[node] == group and self._can_move(node, *group)
                unfused -= {self._fuse_products(node, part, takes_norm, gates, by_gate) for part in parts}
        for node in self._nodes:
            if node not in self._gone and (norm := self._norm_at(node)):
                self._fuse_sum_of_norm(node, norm)
        for node in unfused:
            gate = gates[node]
            _become(node, fusions.gated, gate.op, gate.gate, gate.up)
            self._gone.update(gate.steps)
        nodes = [each for node in self._nodes for each in (*self._added[node], node) if each not in self._gone]
        for node in nodes:
            # A slice of joined products is not dense.
            if node.kind == "method" and node.target == "view" and node.example.dtype is node.args[0].example.dtype:
                node.target = "reshape"
        return nodes

    def _new(self, before: Node, kind: Any, target: Any, *args: Any, **kwargs: Any) -> Node:
        self._added[before].append(node := Node(kind, target, args, kwargs))
        return node

    def _can_move(self, *nodes: Node) -> bool:
        return len({self._spans[node] for node in nodes}) == 1

    def _gate_at(self, node: Node) -> Gate | None:
        gate = gate_at(node, self._users)
        return gate if gate and self._can_move(node, *gate.steps) and _are_alike(gate.gate, gate.up) else None

    def _norm_at(self, node: Node) -> Norm | None:
        """One with a weight that our fused ops take."""
        norm = known_norm(node.held) if node.kind == "module" and len(node.args) == 1 and not node.kwargs else None
        weight = None if norm is None else norm.parts(node.held)[0]
        if weight is None:
            return None
        x = node.args[0].example
        return norm if (weight.dtype, weight.shape) == (x.dtype, x.shape[-1:]) else None

    def _fuse_sum_of_norm(self, node: Node, norm: Norm) -> None:
        """No product can add a sublayer's normalized output, and PyTorch's add would not overlap its neighbours."""
        if added := self._added_to(node):
            total, residual = added
            self._gone.add(node)
            _become(total, launches.norm_and_add, node.args[0], residual, norm, self._new(total, "read", node.target))

    def _can_join(self, x: Node, group: Sequence[Node]) -> bool:
        return (
            len(group) <= _MOST_WEIGHTS
            and self._can_move(*group)
            and (len(group) == 1 or not any(_compat.version_of(each.example) for each in group))
            and launches.fusable_weights([each.held for each in group], x.example) is not None
        )

    def _fuse_products(
        self, x: Node, group: list[Node], takes_norm: bool, gates: dict[Node, Gate], by_gate: dict[Node, Node]
    ) -> Node | None:
        """Return the gated product, if that was fused too."""
        first, options = group[0], dict[str, Any]()
        if takes_norm and (norm := self._norm_at(x)):
            self._gone.add(x)
            options["norm"], x = (norm, self._new(first, "read", x.target)), x.args[0]
        linears = {each: self._new(first, "read", each.target) for each in group}
        if gated := self._gated_by(group, gates, by_gate):
            node, steps = gated
            gate = gates[node]
            order = group if len(group) == 1 else [gate.gate, gate.up]
            _become(node, launches.project, x, [linears[each] for each in order], activation=gate.op, **options)
            self._gone.update(steps)
            return node
        if len(group) > 1:
            joined = self._new(first, "function", launches.project, x, [*linears.values()], **options)
            for at, each in enumerate(group):
                _become(each, operator.getitem, joined, at)
        elif not options and (added := self._added_to(first)):
            self._gone.add(first)
            _become(added[0], launches.project, x, [linears[first]], residual=added[1])
        else:
            _become(first, launches.project, x, [linears[first]], **options)
        return None

    def _gated_by(
        self, group: list[Node], gates: dict[Node, Gate], by_gate: dict[Node, Node]
    ) -> tuple[Node, list[Node]] | None:
        """The gated product that alone reads these products, and the nodes on the way to it."""
        halves: Any = group
        if len(group) == 1 and len(users := self._users[group[0]]) == 1:
            given = arguments(users[0], "chunk")
            halves = self._users[users[0]] if given and given[1:] == [2, -1] and users[0] else ()
        node = next((by_gate[each] for each in halves if each in by_gate), None)
        if node is None or len(halves) != 2:
            return None
        gate = gates[node]
        if [gate.gate, gate.up] not in ([halves, halves[::-1]] if halves is group else [halves]):
            return None
        steps = [*group, *halves, *gate.steps, *(() if halves is group else halves[0].inputs)]
        is_private = all(user is node or user in steps for each in steps for user in self._users[each])
        return (node, steps) if is_private and self._can_move(node, *steps) else None

    def _added_to(self, product: Node) -> tuple[Node, Node] | None:
        """The sum that alone reads this product or norm, and its other term."""
        add, *others = self._users[product] or [None]
        terms = arguments(add, "add")
        if add is None or others or terms is None or not self._can_move(product, add):
            return None
        residual = terms[terms[0] is product]
        return (add, residual) if type(residual) is Node and _are_alike(residual, product) else None

    def _before_transposes(self, node: Node, heads_dim: int) -> tuple[Node, int, list[Node]]:
        steps = []
        while node.name == "transpose" and node.args[1:] in ((1, 2), (2, 1)) and len(self._users[node]) == 1:
            steps.append(node)
            node, heads_dim = node.args[0], 3 - heads_dim
        return node, heads_dim, steps

    def _fuse_heads(self, attend: Node) -> None:
        """Take the rotation of q and k into the attention, and then their norms."""
        state, attention, q, k, v = attend.args
        if q.example.shape[-1] > launches.WIDEST_FUSED_HEAD:
            return
        heads = [(q, 1), (k, 1)]
        for take in (self._take_rotation, self._take_norms):
            (q, q_dim, q_steps), (k, k_dim, k_steps) = (self._before_transposes(*each) for each in heads)
            if any(len(self._users[each]) > 1 for each in (q, k)) or not self._can_move(attend, q, k):
                break
            if (inputs := take(attend, q, k, {q_dim, k_dim})) is not None:
                self._gone.update([q, k, *q_steps, *k_steps])
                heads = list(zip(inputs, (q_dim, k_dim), strict=True))
        q, k = (each if dim == 1 else self._new(attend, "method", "transpose", each, 1, 2) for each, dim in heads)
        attend.args = state, attention, q, k, v

    def _take_rotation(self, attend: Node, q: Node, k: Node, dims: set[int]) -> Sequence[Node] | None:
        is_pair = q.name == k.name == "getitem" and q.args[0] is k.args[0] and (q.args[1], k.args[1]) == (0, 1)
        first, second = (q.args[0], k.args[0]) if is_pair else (q, k)
        rotation = first.held
        if type(rotation) is not Rotation or rotation != second.held or rotation.count != 1 + is_pair:
            return None
        if dims != {rotation.heads_dim} or first.args[rotation.count :] != second.args[rotation.count :]:
            return None
        if not self._can_move(attend, first):
            return None
        self._gone.add(first)
        attend.kwargs["rotation"] = rotation, first.args[rotation.count :]
        return first.args[0], second.args[rotation.count - 1]

    def _take_norms(self, attend: Node, q: Node, k: Node, dims: set[int]) -> Sequence[Node] | None:
        of_q, of_k = self._norm_at(q), self._norm_at(k)
        if of_q is None or of_k is None or of_q.weight_offset != of_k.weight_offset:
            return None
        if of_q.parts(q.held)[1] != of_k.parts(k.held)[1]:
            return None
        attend.kwargs["norms"] = [
            (norm, self._new(attend, "read", each.target)) for norm, each in ((of_q, q), (of_k, k))
        ]
        return q.args[0], k.args[0]


def fused(nodes: list[Node], result: Node, writers: Collection[Node]) -> list[Node]:
    return _Fuser(nodes, result, writers).fused()
