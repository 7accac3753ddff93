"""What the float ops must compute, as fp64 formulas written without the package.

Arguments are CPU tensors. The formulas are differentiable.
"""

import math

import torch


def rms_norm(x, weight=None, eps=1e-6, *, weight_offset=0.0):
    x = x.double()
    y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return y if weight is None else y * (weight.double() + weight_offset)


def fused_add_rms_norm(x, residual, *args, **kwargs):
    h = x.double() + residual.double()
    # The value is rounded and the gradient passes straight through.
    h = h.detach().to(residual.dtype).double() - (h.detach() - h).nan_to_num(0.0)
    return rms_norm(h, *args, **kwargs), h


def swiglu(gate, up):
    gate = gate.double()
    return gate / (1 + (-gate).exp()) * up.double()


def geglu(gate, up):
    gate = gate.double()
    # (1 + tanh(t)) / 2 is sigmoid(2t), which keeps its precision for negative t.
    return gate * (2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).sigmoid() * up.double()


def _lp_norm(x, p, dims):
    total = (x.abs() ** p).sum(dims, keepdim=True)
    # The root has no slope at zero, so it never sees one.
    return torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** (1 / p))


def lp_normalize(x, p=2, dim=-1, *, eps=0.0):
    norm = _lp_norm(x := x.double(), p, dim).clamp(min=eps)
    return x / torch.where(norm == 0, math.inf, norm)


def l2_normalize_faithful(x, dim=-1):
    """Without its roundings, for which there is faithful_oracle.py."""
    return (x := x.double()) / _lp_norm(x, 2, dim)


def _by_map(x, reduce):
    return reduce(x.double().flatten(2)).view(*x.shape[:2], *[1] * (x.ndim - 2))


def global_avg_pool(x):
    return _by_map(x, lambda maps: maps.sum(2) / max(maps.shape[2], 1))


def global_max_pool(x):
    return _by_map(x, lambda maps: torch.nn.functional.pad(maps, (0, 1), value=-math.inf).amax(2))


def global_lp_pool(x, p=2):
    return _by_map(x, lambda maps: _lp_norm(maps, p, 2))


def _per_token(values, q):
    """Shapes one row of values for each token so that it broadcasts over q's heads."""
    if q.ndim == 3:
        return values[:, None]
    batch, _, length, _ = q.shape
    shared = math.prod(values.shape[:-1]) != batch * length
    return values.reshape(1 if shared else batch, 1, length, values.shape[-1])


def computed_cos_sin(q, k, positions, base=10000.0, inv_freq=None, *, interleaved=True, rotary_dim=None, scale=1.0):
    if inv_freq is None:
        width = rotary_dim or q.shape[-1]
        inv_freq = torch.tensor([base ** (-2 * i / width) for i in range(width // 2)], dtype=torch.float64)
    angles = _per_token(positions.double()[..., None] * inv_freq.double(), q)
    return scale * angles.cos(), scale * angles.sin(), interleaved


def table_cos_sin(q, k, cos, sin, positions=None, *, interleaved):
    cos, sin = cos.double(), sin.double()
    if positions is not None:
        cos, sin = cos[positions.long()], sin[positions.long()]
    return _per_token(cos, q), _per_token(sin, q), interleaved


def pair_indices(pairs, interleaved):
    i = torch.arange(pairs)
    return (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)


def rotate(x, cos, sin, interleaved):
    first, second = pair_indices(cos.shape[-1], interleaved)
    x = x.double()
    u, v, y = x[..., first], x[..., second], x.clone()
    y[..., first] = u * cos - v * sin
    y[..., second] = u * sin + v * cos
    return y


def apply_rope(q, k, *args, **kwargs):
    rotation = computed_cos_sin(q, k, *args, **kwargs)
    return rotate(q, *rotation), rotate(k, *rotation)


def apply_rope_table(q, k, *args, **kwargs):
    rotation = table_cos_sin(q, k, *args, **kwargs)
    return rotate(q, *rotation), rotate(k, *rotation)


def qk_norm_rope(q, k, q_weight, k_weight, cos, sin, positions=None, eps=1e-6, *, interleaved, weight_offset=0.0):
    # The cast rounds the gradient too, as it is rounded between the unfused ops.
    q, k = (rms_norm(x, w, eps, weight_offset=weight_offset).to(x.dtype) for x, w in [(q, q_weight), (k, k_weight)])
    return apply_rope_table(q, k, cos, sin, positions, interleaved=interleaved)
