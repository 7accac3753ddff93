"""The backward ops, which are checked against autograd, GeGLU and qk_norm_rope."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import formulas
from benchmarks.cases import inputs
from benchmarks.cases.case import Case, Tensors
from benchmarks.cases.inputs import HEAD_DIM, HIDDEN, MLP, normal
from benchmarks.checks import as_tuple
from benchmarks.contender import Contender, ours
from benchmarks.formulas import EPS, NORMALIZE_EPS, ROPE_BASE
from benchmarks.peers import floats as forward_peers
from benchmarks.peers import training as peers
from benchmarks.results import LARGE, MEDIUM, SMALL
from benchmarks.timing import Function


def _gradients(forward: Function, tensors: Tensors, upstream: Tensors) -> Tensors:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(as_tuple(forward(*leaves)), leaves, upstream)


def _our_backward(op: str, call: Function) -> Contender:
    def registered(_package: object, *tensors: Tensor) -> object:
        return call(getattr(torch.ops.blockops, f"_{op}_backward"), *tensors)

    return Contender(f"{op}_backward", registered, "torch_blockops")


def _along(x: Tensor) -> Tensor:
    """A gradient with a part along x. A norm's backward takes that part out, and a random one has too little of it."""
    return normal(*x.shape).add_(x)


def _rms_norm_backward(residual: bool) -> Case:
    def make_inputs(tokens: int) -> Tensors:
        x, weight = inputs.norm(tokens)
        return _along(x), x, weight, *(inputs.plain(tokens) if residual else ())

    def formula(grad_y: Tensor, x: Tensor, weight: Tensor, *grad_h: Tensor) -> Tensors:
        grad_x, grad_weight = _gradients(formulas.rms_norm, (x, weight), (grad_y,))
        return sum(grad_h, grad_x), grad_weight

    op = _our_backward("rms_norm", lambda op, grad_y, x, w, grad_h=None: op(grad_y, x, w, grad_h, EPS, 0.0, True))
    variant = "residual" if residual else ""
    return Case(make_inputs, formula, [op], peers.rms_norm_backward(residual), variant, [LARGE, MEDIUM])


def _swiglu_backward() -> Case:
    return Case(
        lambda tokens: (normal(tokens, MLP), *inputs.swiglu(tokens)),
        lambda grad_y, gate_up: _gradients(lambda gate, up: F.silu(gate) * up, gate_up.chunk(2, -1), (grad_y,)),
        [_our_backward("swiglu", lambda op, grad_y, gate_up: op(grad_y, *gate_up.chunk(2, -1)))],
        peers.swiglu_backward(),
        only_at=[LARGE, MEDIUM],
    )


def _geglu() -> Case:
    return Case(
        lambda tokens: (normal(tokens, MLP), normal(tokens, MLP)),
        formulas.geglu,
        [ours("geglu", lambda op, gate, up: op(gate, up))],
        forward_peers.geglu(),
        only_at=[LARGE, MEDIUM, SMALL],
    )


def _geglu_backward() -> Case:
    return Case(
        lambda tokens: (normal(tokens, MLP), normal(tokens, MLP), normal(tokens, MLP)),
        lambda grad_y, gate, up: _gradients(formulas.geglu, (gate, up), (grad_y,)),
        [_our_backward("geglu", lambda op, grad_y, gate, up: op(grad_y, gate, up))],
        peers.geglu_backward(),
        only_at=[LARGE, MEDIUM],
    )


def _rope_backward(name: str, make_inputs: Function, tables: Function, call: Function) -> Case:
    def formula(grad_q: Tensor, grad_k: Tensor, *angles: Tensor) -> Tensors:
        # A rotation is linear, so any point will do.
        grads, (cos, sin) = (grad_q, grad_k), tables(*angles)
        return _gradients(lambda q, k: formulas.rope(q, k, cos, sin, interleaved=False), grads, grads)

    return Case(make_inputs, formula, [_our_backward(name, call)], peers.rope_backward(tables), only_at=[LARGE, MEDIUM])


def _lp_normalize_backward(width: int) -> Case:
    def make_inputs(tokens: int) -> Tensors:
        (x,) = inputs.plain(tokens, width)
        return _along(x), x

    return Case(
        make_inputs,
        lambda grad_y, x: _gradients(lambda x: F.normalize(x.float(), dim=-1).to(x.dtype), (x,), (grad_y,)),
        [_our_backward("lp_normalize", lambda op, grad_y, x: op(grad_y, x, 2, -1, NORMALIZE_EPS))],
        peers.lp_normalize_backward(),
        f"width{width}",
        [LARGE],
    )


def _qk_norm_rope() -> Case:
    def make_inputs(tokens: int) -> Tensors:
        q, k, cos, sin, _ = inputs.rope_table(tokens)
        return q, k, *(1 + normal(2, HEAD_DIM) / 4), cos, sin

    op = ours("qk_norm_rope", lambda op, *tensors: op(*tensors, eps=EPS, interleaved=False))
    return Case(make_inputs, formulas.qk_norm_rope, [op], peers.qk_norm_rope())


def _qk_norm_rope_both_ways() -> Case:
    forward = _qk_norm_rope()

    def make_inputs(tokens: int) -> Tensors:
        tensors = forward.inputs(tokens)
        return *tensors, *map(_along, forward.formula(*tensors))

    def both_ways(function: Function, *tensors: Tensor) -> Tensors:
        *learned, cos, sin, grad_q, grad_k = tensors
        leaves = [tensor.detach().requires_grad_() for tensor in learned]
        outputs = function(*leaves, cos, sin)
        return *(output.detach() for output in outputs), *torch.autograd.grad(outputs, leaves, (grad_q, grad_k))

    op, *rivals = (replace(contender, around=both_ways) for contender in (*forward.ours, *forward.peers))
    formula = partial(both_ways, forward.formula)
    return Case(make_inputs, formula, [op], rivals, "with-backward", [LARGE], memory_bound=False)


CASES = [
    _rms_norm_backward(residual=False),
    _rms_norm_backward(residual=True),
    _swiglu_backward(),
    _geglu(),
    _geglu_backward(),
    _rope_backward(
        "apply_rope",
        inputs.rope,
        formulas.cos_sin,
        lambda op, q, k, positions, _inv_freq: op(q, k, positions, ROPE_BASE, interleaved=False),
    ),
    _rope_backward(
        "apply_rope_table",
        lambda tokens: inputs.rope_table(tokens)[:4],
        lambda cos, sin: (cos, sin),
        lambda op, *tensors: op(*tensors, interleaved=False),
    ),
    *(_lp_normalize_backward(width) for width in (HIDDEN, HEAD_DIM)),
    _qk_norm_rope(),
    _qk_norm_rope_both_ways(),
]
