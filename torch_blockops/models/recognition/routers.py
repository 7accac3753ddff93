"""A router that returns its logits, and the weights and the indices that `route_tokens` makes of them."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops.functional.experts import route_tokens
from torch_blockops.functional.fused_linear import fused_linear
from torch_blockops.models.recognition.confirming import miniature, require_same, trial
from torch_blockops.models.recognition.memory import Memory
from torch_blockops.tracing.algebra import Terms, arguments, has_plain_steps, uncast
from torch_blockops.tracing.graph import Node, Untraceable, ancestors, users_of
from torch_blockops.tracing.symbols import Held
from torch_blockops.tracing.tracer import Facts, Tracer, paths

_UNKNOWN = "it routes otherwise than route_tokens"
_SAMPLE_TOKENS = 64


class Router(NamedTuple):
    # Takes the module, tokens [T, H] and the dtype of the weights, and returns what the module does.
    run: Callable[[Any, Tensor, torch.dtype], tuple[Tensor, ...]]
    # The places of the logits, the weights and the indices among those results.
    order: tuple[int, ...]


def _softmax_first(logits: Any, top_k: Any, dim: int, is_sorted: bool) -> tuple[Any, ...]:
    best = logits.softmax(dim).topk(top_k, sorted=is_sorted)
    return best[0], best[1]


def _softmax_last(logits: Any, top_k: Any, dim: int, is_sorted: bool) -> tuple[Any, ...]:
    best = logits.topk(top_k, sorted=is_sorted)
    return best[0].softmax(dim), best[1]


def _in_groups(logits: Any, top_k: Any, bias: Any, experts: Any, groups: Any, top_groups: Any) -> tuple[Any, ...]:
    """DeepSeek-V3's. The third result is its write to the mask of groups."""
    scores, size = logits.sigmoid(), experts // groups
    sums = (scores + bias).view(-1, groups, size).topk(2)[0].sum(-1)
    mask = torch.zeros_like(sums)
    write = mask.scatter_(1, sums.topk(top_groups, sorted=False)[1], 1)
    is_kept = mask.unsqueeze(-1).expand(-1, groups, size).reshape(-1, experts).bool()
    indices = (scores + bias).masked_fill(~is_kept, -torch.inf).topk(top_k, sorted=False)[1]
    return scores.gather(1, indices), indices, write


def _finished(choose: Any, least_sum: float | None, scale: Any, *given: Any) -> tuple[Any, ...]:
    weights, *others = choose(*given)
    if least_sum is not None:
        total = weights.sum(-1, True)
        weights = weights / (total + least_sum if least_sum else total)
    return weights if scale is None else weights * scale, *others


def _choices(nodes: Sequence[Node]) -> Iterator[tuple[Any, tuple[Any, ...], dict[str, Any]]]:
    """Each formula that these nodes may be, with its arguments after the logits, and the op's."""
    options: dict[str, Any]
    sizes = [given[1] for node in nodes if (given := arguments(node, "topk"))]
    if len(sizes) == 1:
        for choose, dim, is_sorted in itertools.product((_softmax_first, _softmax_last), (-1, 1), (True, False)):
            options = {"renormalize": True} if choose is _softmax_last else {}
            yield choose, (sizes[0], dim, is_sorted), {"top_k": sizes[0], **options}
    divisions = [node.args for node in nodes if node.name == "floordiv"]
    if len(sizes) == 3 and divisions:
        (_, top_groups, top_k), (experts, groups) = sizes, divisions[0]
        for bias in (node for node in nodes if isinstance(node.held, Tensor) and node.held.ndim == 1):
            options = {"top_k": top_k, "bias": bias, "score": "sigmoid", "groups": groups, "top_groups": top_groups}
            yield _in_groups, (top_k, bias, experts, groups, top_groups), options


def _writes_left(nodes: Sequence[Node], result: Any) -> list[Node]:
    """Turn a division in place whose operand nobody reads again into a plain one. Other writes must come first."""
    users, left = users_of(nodes, result), []
    for node in (each for each in nodes if each.writes):
        readers = users.get(node.args[0], [None]) if node.args and type(node.args[0]) is Node else [None]
        if node.target is operator.itruediv and readers[-1] is node:
            node.target = operator.truediv
        elif readers[0] is node:
            left.append(node)
        else:
            raise Untraceable(_UNKNOWN)
    return left


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Unlike cuBLAS, our product overlaps with its neighbours in a step."""
    if x.itemsize != 2 or weight.dtype is not x.dtype:
        return F.linear(x, weight, bias)
    return fused_linear(x, [weight], biases=[] if bias is None else [bias])


def _order(tracer: Tracer) -> tuple[int, ...]:
    def role(node: Any) -> int:
        is_index = type(node) is Node and node.name == "getitem" and node.args[1] == 1
        return 2 if is_index else 0 if arguments(uncast(node), "linear") else 1

    roles = [role(each) for each in tracer.result] if type(tracer.result) is tuple else []
    if sorted(roles) != [0, 1, 2]:
        raise Untraceable("it does not return logits, weights and indices")
    return tuple(map(roles.index, range(3)))


def _rewritten(tracer: Tracer, order: Sequence[int]) -> tuple[list[Node], Any]:
    nodes, result, terms = tracer.nodes, tuple(tracer.result[at] for at in order), Terms()
    logits, writes = uncast(result[0]), _writes_left(nodes, result)
    before = ancestors(result[0])
    if any(node.writes or node.kind == "module" for node in before) or not has_plain_steps(nodes, (result, writes)):
        raise Untraceable(_UNKNOWN)
    scales = [None, *(node for node in nodes if type(node.held) in (int, float))]
    for (choose, given, options), least_sum, scale in itertools.product(_choices(nodes), (None, 0.0, 1e-20), scales):
        if terms.equal((*result[1:], *writes), functools.partial(_finished, choose, least_sum), scale, logits, *given):
            options = {"renormalize": least_sum is not None, "scale": scale or 1.0} | options
            break
    else:
        raise Untraceable(_UNKNOWN)
    logits.target, dtype = _product, Node("input", "dtype")
    routed = Node("function", route_tokens, (logits,), options | {"dtype": dtype})
    parts = [Node("function", operator.getitem, (routed, at)) for at in range(2)]
    needed = ancestors((result[0], routed))
    results = tuple((result[0], *parts)[order.index(at)] for at in range(3))
    return [dtype, *(node for node in nodes if node in needed), routed, *parts], results


def _recognize(module: Any, facts: Facts, _: None) -> Router:
    def run(tracer: Tracer) -> Any:
        return tracer.lower(tracer.forward(Held(tracer, "self", module), [tracer.input("x")], {}))

    found = set()
    for tracer in paths(Tracer, facts, run):
        found.add((order := _order(tracer), tuple(facts.lines(*_rewritten(tracer, order)))))
    if len(found) > 1:
        raise Untraceable("its routing depends on the mode, the size or the values")
    router = Router(facts.function("self, x, dtype", found.pop()[1]), order)
    _confirm(module, router)
    return router


def _confirm(module: Any, router: Router) -> None:
    def by_expert(results: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        logits, weights, indices = (results[at] for at in router.order)
        return logits, torch.zeros_like(logits).scatter(1, indices, weights)

    with trial() as random:
        copy = miniature(module, random)
        # A miniature's large weight is one value, with which all experts would tie.
        copy.weight = torch.nn.Parameter(random(*copy.weight.shape))
        x = random(_SAMPLE_TOKENS, copy.weight.shape[1]) / copy.weight.shape[1] ** 0.5
        require_same(by_expert(router.run(copy, x, x.dtype)), by_expert(copy.forward(x)))


ROUTERS = Memory(_recognize)
