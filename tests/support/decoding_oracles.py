"""`fused_linear`, `decode_attention` and `sample_tokens` in fp64, for the tests that walk every op.

Each float result comes with the error that the roundings of its unfused ops could add, besides its own last one.
"""

import math

import format_oracles
import oracles
import torch
from tensors import FP32, FP64

SUM_ERROR = {FP32: 1e-6, FP64: 1e-12}
# Neither SiLU nor GELU is steeper.
_STEEPEST_ACTIVATION = 1.13


def _errors(dtype):
    """The relative errors of one rounding to this dtype, and of a sum."""
    return SUM_ERROR.get(dtype, torch.finfo(dtype).eps / 2), SUM_ERROR[torch.promote_types(dtype, FP32)]


def fused_linear(
    x, weights, scales, global_scales, biases, norm_weight=None, residual=None, eps=1e-6, *,
    weight_offset=0.0, activation=None, inverse_global_scale=False,
):  # fmt: skip
    rounding, summing = _errors(x.dtype)
    rows = x.double() if norm_weight is None else oracles.rms_norm(x, norm_weight, eps, weight_offset=weight_offset)
    # For many rows a GPU rounds the decoded weight to x's dtype.
    term_error = summing + rounding * ((norm_weight is not None) + (bool(scales) and x.shape[:-1].numel() > 16))
    products, errors = [], []
    for at, weight in enumerate(weights):
        if global_scales:
            product, terms = format_oracles.nvfp4_linear(
                rows, weight, scales[at], global_scales[at], inverse_global_scale=inverse_global_scale
            )
        elif scales:
            oracle = format_oracles.mxfp4_linear if weight.dtype is torch.uint8 else format_oracles.fp8_weight_linear
            product, terms = oracle(rows, weight, scales[at])
        else:
            product, terms = rows @ weight.double().T, rows.abs() @ weight.double().abs().T
        bias = biases[at].double() if biases else torch.zeros((), dtype=FP64)
        products.append(product + bias)
        errors.append(term_error * terms + rounding * (bias.abs() + products[-1].abs()))
    if activation is None:
        y, error = torch.cat(products, -1), torch.cat(errors, -1)
    else:
        gated, (gate, up), (gate_error, up_error) = getattr(oracles, activation), products, errors
        y = gated(gate, up)
        error = _STEEPEST_ACTIVATION * gate_error * (up.abs() + up_error) + gated(gate, up_error).abs()
        error += rounding * y.abs()
    return y if residual is None else y + residual.double(), error


def decode_attention(
    written_keys, q, k, v, key_cache, value_cache, lengths, starts=None, cos=None, sin=None,
    q_weight=None, k_weight=None, sinks=None, *,
    scale=None, window=None, softcap=None, interleaved=None, eps=1e-6, weight_offset=0.0,
):  # fmt: skip
    """Return the result, which reads `written_keys`, and the keys, each with its error; and then the values."""
    (batch, heads, tokens, width), slots = q.shape, key_cache.shape[2]
    rounding, summing = _errors(q.dtype)

    def positioned(x, weight):
        x = x.double() if weight is None else oracles.rms_norm(x, weight, eps, weight_offset=weight_offset)
        return x if cos is None else oracles.apply_rope_table(x, x, cos, sin, interleaved=interleaved)[0]

    q, k, keys, values = positioned(q, q_weight), positioned(k, k_weight), key_cache.double(), value_cache.clone()
    y, y_error = (torch.zeros(batch, tokens, heads, width, dtype=FP64) for _ in range(2))
    key_error, group = torch.zeros_like(keys), torch.arange(heads) // (heads // k.shape[1])
    sinks = torch.full((heads, 1), -math.inf, dtype=FP64) if sinks is None else sinks.double()[:, None]
    for b, length in enumerate(lengths.expand(batch).tolist()):
        new = [token % slots for token in range(length, length + tokens)]
        keys[b][:, new], values[b][:, new] = k[b], v[b]
        # The rounded norm of each value of a pair reaches both.
        key_error[b][:, new] = 2 * rounding * k[b].abs().amax(-1, keepdim=True) * (cos is not None)
        for s in range(tokens):
            first = max(0 if starts is None else int(starts.expand(batch)[b]), length + s + 1 - (window or math.inf))
            if not (seen := [token % slots for token in range(first, length + s + 1)]):
                continue
            terms = q[b, :, s, None] * written_keys[b][group][:, seen].double() * (scale or width**-0.5)
            scores = terms.sum(-1) if softcap is None else softcap * (terms.sum(-1) / softcap).tanh()
            shares, seen_values = torch.cat([scores, sinks], -1).softmax(-1)[:, :-1, None], values[b][group][:, seen]
            y[b, s] = (shares * seen_values).sum(1)
            # The roundings of q are independent, so they add as squares. A tensor core also takes rounded shares.
            score_error = 4 * rounding * terms.norm(dim=-1).amax(-1, keepdim=True)
            y_error[b, s] = (2 * score_error + rounding + summing) * (shares * seen_values.abs()).sum(1)
    return (y, y_error), (keys, key_error), values


def sample_tokens(logits, noise=None, *, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    def choose(row, draws):
        largest = max(row)
        if draws is None:
            return row.index(largest)
        ranked = sorted(range(len(row)), key=lambda token: (row[token], token), reverse=True)
        ranked = [token for token in ranked if row[token] >= row[ranked[min(top_k, len(row)) - 1]]]
        odds = {token: math.exp((row[token] - largest) / temperature) for token in ranked}
        kept, above, total = [], 0.0, math.fsum(odds.values())
        for token in ranked:
            if odds[token] >= min_p and (top_p == 1 or not kept or above < top_p * total):
                kept.append(token)
            above += odds[token]
        return max(sorted(kept), key=lambda token: odds[token] / draws[token])

    rows = logits.double().reshape(-1, logits.shape[-1]).tolist()
    draws = [None] * len(rows) if noise is None else noise.reshape(-1, noise.shape[-1]).tolist()
    return torch.tensor(list(map(choose, rows, draws)), dtype=torch.int64).view(logits.shape[:-1])
