"""`route_tokens` and `experts_mlp` in fp64, a token or an expert at a time."""

import math

import format_oracles
import oracles
import torch
from decoding_oracles import SUM_ERROR
from tensors import FP32, FP64

# Scores that differ by less may tie in fp32.
_NEAR = 5e-7
# No activation is steeper in the gate.
_STEEPEST = 1.13


def _ranked(values, among):
    return sorted(among, key=lambda at: (not math.isnan(values[at]), 0 if math.isnan(values[at]) else -values[at], at))


def assert_best_picks(indices, logits, top_k, bias=None, *, score="softmax", groups=1, top_groups=1, **_):
    """Picks by logits are exact. Where scores are compared, those within fp32's error may swap."""
    logits = logits.double().reshape(-1, logits.shape[-1])
    scores = (logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)) + (0 if bias is None else bias.double())
    size = logits.shape[-1] // groups
    for picks, row, scored in zip(indices.reshape(-1, top_k).tolist(), logits.tolist(), scores.tolist(), strict=True):
        assert len(set(picks)) == top_k and min(picks) >= 0 and max(picks) < len(row)
        members = [range(group * size, (group + 1) * size) for group in range(groups)]
        sums = [sum(scored[at] for at in _ranked(scored, each)[:2]) for each in members]
        order = _ranked(sums, range(groups))
        if top_groups < groups and 0 < sums[order[top_groups - 1]] - sums[order[top_groups]] < 2 * _NEAR:
            continue
        best = _ranked(row if bias is None else scored, [at for group in order[:top_groups] for at in members[group]])
        for ours, right in zip(picks, best, strict=False):
            assert ours == right or (bias is not None and 0 < abs(scored[ours] - scored[right]) < _NEAR), (picks, best)


def routing_weights(indices, logits, top_k, bias=None, *, score="softmax", renormalize=True, scale=1.0, **_):
    logits = logits.double()
    weights = (logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)).gather(-1, indices)
    return scale * (weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalize else weights)


def decoded(data, scales=None, global_scale=None, inverse=False):
    """One expert's matrix, [N, K] in fp64."""
    if scales is None:
        return data.double()
    rows = torch.eye(data.shape[1] * (2 if data.dtype is torch.uint8 else 1), dtype=FP64)
    if global_scale is not None:
        return format_oracles.nvfp4_linear(rows, data, scales, global_scale, inverse_global_scale=inverse)[0].T
    oracle = format_oracles.mxfp4_linear if data.dtype is torch.uint8 else format_oracles.fp8_weight_linear
    return oracle(rows, data, scales)[0].T


def rounded_again(data, scales, global_scale=None, inverse=False):
    """A 4-bit matrix as FP8 tensor cores get it."""
    width = 2 * data.shape[1]
    rows = torch.eye(width).to(torch.float8_e4m3fn), torch.ones(width, 1)
    return format_oracles.w4a8_linear(*rows, data, scales, global_scale, inverse_global_scale=inverse)[0].T


def in_fp8_rows(x, dtype):
    """Rounded to `dtype`, and then to E4M3. The gradient passes straight through."""
    pair = format_oracles.quantize_fp8(x.detach().to(dtype), block="row")
    return format_oracles.dequantize_fp8(*pair, block="row", dtype=FP32).double() + (x - x.detach())


def _clamped(gate, up, alpha, limit):
    gate = torch.where(gate > limit, limit, gate)
    return gate / (1 + (-alpha * gate).exp()) * (1 + torch.where(up.abs() > limit, limit * up.sign(), up))


def experts_mlp(
    x, indices, routing_weights, weights, scales=(), global_scales=(), biases=(), *,
    activation="swiglu", alpha=1.702, limit=7.0, inverse_global_scale=False, decode=decoded, rounds=lambda rows: rows,
):  # fmt: skip
    """The result, which autograd can follow, and the error that roundings to x's dtype may add before its last one.

    Those of a product's many terms are independent, so they add as a root of squares, of which six are allowed.
    """
    rounding = SUM_ERROR.get(x.dtype, torch.finfo(x.dtype).eps / 2)
    summing = SUM_ERROR[torch.promote_types(x.dtype, FP32)]
    rows, picks = x.double().reshape(x.shape[:-1].numel(), x.shape[-1]), indices.unsqueeze(0).flatten(0, -2)
    factors, y, error = routing_weights.double().reshape(picks.shape), torch.zeros_like(rows), torch.zeros_like(rows)

    def product(inputs, inputs_error, expert, at):
        tensors = [each[at][expert] if each else None for each in (weights, scales, global_scales)]
        matrix, bias = decode(*tensors, inverse_global_scale).T, biases[at][expert].double() if biases else 0.0
        result = rounds(inputs) @ matrix + bias
        with torch.no_grad():
            spread = ((inputs_error**2 + (rounding * inputs) ** 2 / 3) @ matrix**2).sqrt()
            return result, spread + summing * (inputs.abs() @ matrix.abs()) + rounding * (abs(bias) + result.abs()) / 2

    for expert in sorted(set(picks.flatten().tolist()) & set(range(len(weights[0])))):
        tokens, places = (picks == expert).nonzero().T
        (gate, gate_error), (up, up_error) = (product(rows[tokens], 0.0, expert, at) for at in (0, 1))
        is_clamped = activation == "clamped_swiglu"
        hidden = _clamped(gate, up, alpha, limit) if is_clamped else getattr(oracles, activation)(gate, up)
        hidden_error = _STEEPEST * gate_error * (up.abs() + is_clamped) + gate.abs() * up_error
        output, output_error = product(hidden, hidden_error.detach(), expert, 2)
        factor = factors[tokens, places, None]
        y, error = y.index_add(0, tokens, factor * output), error.index_add(0, tokens, 6 * factor.abs() * output_error)
    return y.view(x.shape), error.detach().view(x.shape)
