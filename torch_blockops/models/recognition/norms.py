"""`x * rsqrt(mean(x^2) + eps)`, times `weight`, `1 + weight` or nothing."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_blockops.functional.norm import rms_norm
from torch_blockops.models.recognition.confirming import miniature, require_same, trial
from torch_blockops.models.recognition.memory import Memory
from torch_blockops.tracing import code
from torch_blockops.tracing.algebra import Terms, arguments, has_plain_steps, require_one_dtype
from torch_blockops.tracing.graph import Node, Untraceable, leaves
from torch_blockops.tracing.symbols import Held
from torch_blockops.tracing.tracer import Facts, Tracer, paths, stock_class

NOT_A_NORM = "it is no RMSNorm"
_DTYPES = torch.bfloat16, torch.float16, torch.float32


class Norm(NamedTuple):
    # Gives a module's weight, or None, and its eps.
    parts: Callable[[Any], tuple[Any, float]]
    weight_offset: float
    # What a weight in another dtype than x's does: "keeps" x's dtype, "promotes" it, or something "other".
    mixing: str


def _scaled(y: Any, weight: Any, offset: float) -> Any:
    return y if weight is None else y * (weight + offset if offset else weight)


def _by_mean(x: Any, eps: Any, weight: Any, offset: float) -> Any:
    return _scaled(x * (x.pow(2).mean(-1, True) + eps).rsqrt(), weight, offset)


def _by_sum(x: Any, eps: Any, weight: Any, offset: float) -> Any:
    return _scaled(x * (x.pow(2).sum(-1, True) / x.shape[-1] + eps).rsqrt(), weight, offset)


def _over_the_weights_shape(x: Any, eps: Any, weight: Any, offset: float) -> Any:
    return F.rms_norm(x, weight.shape, weight + offset if offset else weight, eps)


def _match(tracer: Tracer) -> tuple[str, str | None, float]:
    """The source of the weight and of eps, and the offset. An eps of None is the default of `F.rms_norm`."""
    nodes, result, terms = tracer.nodes, tracer.result, Terms()
    weights = [node for node in nodes if isinstance(node.held, Tensor)]
    numbers: list[Any] = [node for node in nodes if type(node.held) in (int, float)]
    numbers += [each for node in nodes for each in leaves((node.args, node.kwargs)) if type(each) is float]
    # That default follows the dtype, so a cast would change it.
    numbers += [None for node in nodes if (given := arguments(node, "rms_norm")) and given[0] is nodes[0]]
    if len(weights) < 2 and any(node.name in ("mean", "sum", "rms_norm") for node in nodes):
        weight = weights[0] if weights else None
        formulas = _by_mean, _by_sum, *([] if weight is None else [_over_the_weights_shape])
        for formula, eps, offset in itertools.product(formulas, numbers, (0.0, 1.0)):
            if terms.equal(result, formula, nodes[0], eps, weight, offset):
                if not has_plain_steps(nodes, result):
                    raise Untraceable("it is an RMSNorm in another precision, or with other effects")
                if weight is not None:
                    tracer.assume(f"{weight.target}.ndim", weight.held.ndim)
                    if weight.held.ndim != 1:
                        raise Untraceable("its weight is not a vector")
                elif eps is None:
                    raise Untraceable("it is an RMSNorm with neither a weight nor an eps")
                source = eps.target if type(eps) is Node else None if eps is None else repr(eps)
                return weight.target if weight else "None", source, offset
    raise Untraceable(NOT_A_NORM)


def _default_eps(weight: Tensor) -> float:
    return torch.finfo(torch.float64 if weight.dtype is torch.float64 else torch.float32).eps


def _recognize(module: Any, facts: Facts, _: None) -> Norm:
    def run(tracer: Tracer) -> Any:
        return tracer.lower(tracer.forward(Held(tracer, "self", module), [tracer.input("x")], {}))

    forward = code.undecorated(facts.bind(stock_class(module), "forward"))
    if forward.__code__.co_argcount - len(forward.__defaults__ or ()) > 2:
        raise Untraceable(NOT_A_NORM)
    matches = {tracer: _match(tracer) for tracer in paths(Tracer, facts, run)}
    (weight, eps, offset), *others = set(matches.values())
    if others:
        raise Untraceable("its eps or its weight depends on the mode, the size or the values")
    require_one_dtype(list(matches))
    parts = facts.function("self", [f"return {weight}, {eps or f'{facts.constant(_default_eps)}({weight})'}"])
    mixing = _confirm(module, parts, offset)
    # The default eps is that of x's dtype, which `parts` knows only as the weight's.
    return Norm(parts, offset, mixing if eps else "other")


def _confirm(module: Any, parts: Callable[[Any], tuple[Any, float]], offset: float) -> str:
    with trial() as random:
        copy = miniature(module, random)
        weight, eps = parts(copy)
        width = (*getattr(module, "normalized_shape", ()), 32)[0] if weight is None else len(weight)
        # The small rows show eps.
        x = random(4, width) * torch.tensor([[1e-4], [1e-2], [1], [1e3]], dtype=torch.float32)
        for row in x:
            require_same(rms_norm(row[None, None], weight, eps, weight_offset=offset), copy.forward(row[None, None]))
        mixings = {"keeps", "promotes"}
        for of_x, of_weight in itertools.product(_DTYPES, repeat=2):
            dtype = copy.to(of_weight).forward(x[None].to(of_x)).dtype
            if dtype is not of_x and (weight is None or of_x is of_weight):
                raise Untraceable("it is an RMSNorm that changes its input's dtype")
            mixings -= {"keeps"} if dtype is not of_x else set()
            mixings -= {"promotes"} if dtype is not torch.promote_types(of_x, of_weight) else set()
    return min(mixings, default="other")


NORMS = Memory(_recognize)


def known_norm(module: Any) -> Norm | None:
    return NORMS.recall(module, stock_class(module))
