"""What the ops must compute, written without the package: fp64 formulas, and NVFP4 by table look-up.

Arguments are CPU tensors. The float formulas are differentiable.
"""

import math

import numpy as np
import torch

E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=np.float32)
# Bytes 0x00 to 0x7E: four exponent bits with bias 7, three mantissa bits. 0x7F is NaN.
E4M3_VALUES = np.array(
    [m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)][:-1],
    dtype=np.float32,
)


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


def midpoints(table):
    return (table[:-1] + table[1:]) / np.float32(2)


def nearest_code(magnitudes, table):
    """The index of the nearest entry: ties go to the even index, and large values saturate."""
    ties = midpoints(table)
    below, above = np.searchsorted(ties, magnitudes, "left"), np.searchsorted(ties, magnitudes, "right")
    return np.where(below % 2 == 0, below, above).astype(np.uint8)


def _swizzled_offsets(rows, columns):
    r, c = np.ogrid[:rows, :columns]
    return ((r // 128) * -(-columns // 4) + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4


def swizzle(scales):
    rows, columns = math.prod(scales.shape[:-1]), scales.shape[-1]
    out = np.zeros((-(-rows // 128) * 128, -(-columns // 4) * 4), dtype=np.uint8)
    out.reshape(-1)[_swizzled_offsets(rows, columns)] = scales.reshape(rows, columns)
    return out


def nvfp4_global_scale(x):
    x = x.float().numpy()
    largest = np.abs(x[np.isfinite(x)]).max(initial=np.float32(0))
    return torch.tensor(max(largest / np.float32(2688), np.float32(2.0**-120)) if largest else np.float32(1))


@np.errstate(all="ignore")
def quantize_nvfp4(x, global_scale, *, scale_layout="row"):
    *leading, width = x.shape
    g = np.float32(global_scale.item())
    blocks = x.float().numpy().reshape(*leading, width // 16, 16)
    finite = np.isfinite(blocks).all(-1)
    blocks = np.where(finite[..., None], blocks, np.float32(0))
    wanted = np.abs(blocks).max(-1) / np.float32(6) / g
    scales = nearest_code(np.clip(wanted, np.float32(2.0**-6), np.float32(448)), E4M3_VALUES)
    scaled = blocks * (np.float32(1) / g / E4M3_VALUES[scales])[..., None]
    codes = nearest_code(np.abs(scaled), E2M1_VALUES) | (np.signbit(scaled).astype(np.uint8) << 3)
    data = (codes[..., 0::2] | (codes[..., 1::2] << 4)).reshape(*leading, width // 2)
    scales = np.where(finite, scales, np.uint8(0x7F))
    scales = swizzle(scales) if scale_layout == "swizzled" else scales
    return torch.tensor(data), torch.tensor(scales).view(torch.float8_e4m3fn)


@np.errstate(all="ignore")
def dequantize_nvfp4(data, scales, global_scale, *, scale_layout="row", dtype=None):
    *leading, columns = (*data.shape[:-1], data.shape[-1] // 8)
    data, scales = data.numpy(), scales.view(torch.uint8).numpy()
    if scale_layout == "swizzled":
        scales = scales.reshape(-1)[_swizzled_offsets(math.prod(leading), columns)].reshape(*leading, columns)
    positive = np.append(E4M3_VALUES, np.float32("nan"))
    factors = np.concatenate([positive, -positive])[scales] * np.float32(global_scale.item())
    codes = np.stack([data & 15, data >> 4], -1).reshape(*leading, columns, 16)
    values = np.concatenate([E2M1_VALUES, -E2M1_VALUES])[codes] * factors[..., None]
    return torch.tensor(values.reshape(*leading, columns * 16)).to(dtype or torch.bfloat16)
