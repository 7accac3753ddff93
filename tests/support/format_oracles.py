"""Every number format by table look-up in NumPy, written without the package. Arguments are CPU tensors."""

import math

import numpy as np
import torch
from tensors import BF16, E4M3, E5M2, E8M0

E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=np.float32)
# Bytes 0x00 to 0x7E: four exponent bits with bias 7, three mantissa bits. 0x7F is NaN.
E4M3_VALUES = np.array(
    [m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)][:-1],
    dtype=np.float32,
)
# Bytes 0x00 to 0x7B: five exponent bits with bias 15, two mantissa bits. 0x7C is Inf and the rest NaN.
E5M2_VALUES = np.array(
    [m / 4 * 2.0**-14 if e == 0 else (1 + m / 4) * 2.0 ** (e - 15) for e in range(31) for m in range(4)],
    dtype=np.float32,
)
E8M0_VALUES = np.array([2.0 ** (e - 127) for e in range(255)] + [math.nan], dtype=np.float32)
FP8_VALUES = {E4M3: E4M3_VALUES, E5M2: E5M2_VALUES}
MSE_STEPS = (0, -1, 1, 4, 5)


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


def encode_e2m1(values):
    codes = nearest_code(np.abs(values), E2M1_VALUES) | (np.signbit(values).astype(np.uint8) << 3)
    return torch.tensor(codes[..., 0::2] | (codes[..., 1::2] << 4))


def decode_e2m1(data):
    codes = np.stack([data.numpy() & 15, data.numpy() >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    return np.concatenate([E2M1_VALUES, -E2M1_VALUES])[codes]


def encode_fp8(values, dtype):
    codes = nearest_code(np.abs(values), FP8_VALUES[dtype]) | (np.signbit(values).astype(np.uint8) << 7)
    return torch.tensor(np.ascontiguousarray(codes)).view(dtype)


def decode_fp8(data):
    special = [math.nan] if data.dtype == E4M3 else [math.inf, math.nan, math.nan, math.nan]
    positive = np.append(FP8_VALUES[data.dtype], np.float32(special))
    return np.concatenate([positive, -positive])[data.view(torch.uint8).numpy()]


def _finite_blocks(x, size):
    """`[..., K / size, size]` with zeros for each block that holds NaN or Inf, and which blocks hold neither."""
    blocks = x.float().numpy().reshape(*x.shape[:-1], x.shape[-1] // size, size)
    finite = np.isfinite(blocks).all(-1)
    return np.where(finite[..., None], blocks, np.float32(0)), finite


def _stored(scales, scale_layout, dtype):
    return torch.tensor(swizzle(scales) if scale_layout == "swizzled" else scales).view(dtype)


def _loaded(scales, scale_layout, shape):
    scales = scales.view(torch.uint8)
    if scale_layout == "row":
        return scales
    return torch.tensor(scales.numpy().reshape(-1)[_swizzled_offsets(math.prod(shape[:-1]), shape[-1])].reshape(shape))


def _least_error_scales(blocks, scales, g):
    candidates = np.stack([np.clip(scales.astype(int) + step, 0x08, 0x7E) for step in MSE_STEPS]).astype(np.uint8)
    steps, magnitudes, inverse = E4M3_VALUES[candidates][..., None], np.abs(blocks), np.float32(1) / g
    decoded = E2M1_VALUES[nearest_code(magnitudes * (inverse / steps), E2M1_VALUES)] * steps
    errors = np.square(magnitudes * inverse - decoded)
    while errors.shape[-1] > 1:
        errors = errors[..., 0::2] + errors[..., 1::2]
    return np.take_along_axis(candidates, errors[..., 0].argmin(0)[None], 0)[0]


@np.errstate(all="ignore")
def quantize_nvfp4(x, global_scale, *, scale_layout="row", scale_rule="max"):
    g = np.float32(global_scale.item())
    blocks, finite = _finite_blocks(x, 16)
    wanted = np.abs(blocks).max(-1) / np.float32(6) / g
    scales = nearest_code(np.clip(wanted, np.float32(2.0**-6), np.float32(448)), E4M3_VALUES)
    if scale_rule == "mse":
        scales = _least_error_scales(blocks, scales, g)
    scaled = blocks * (np.float32(1) / g / E4M3_VALUES[scales])[..., None]
    return encode_e2m1(scaled.reshape(x.shape)), _stored(np.where(finite, scales, np.uint8(0x7F)), scale_layout, E4M3)


@np.errstate(all="ignore")
def _multiplier(global_scale, is_inverse):
    g = np.float32(global_scale.item())
    return np.float32(1) / g if is_inverse else g


def dequantize_nvfp4(data, scales, global_scale, *, scale_layout="row", dtype=None, inverse_global_scale=False):
    scales = _loaded(scales, scale_layout, (*data.shape[:-1], data.shape[-1] // 8))
    factors = decode_fp8(scales.view(E4M3)) * _multiplier(global_scale, inverse_global_scale)
    return torch.tensor(decode_e2m1(data) * factors.repeat(16, -1)).to(dtype or BF16)


@np.errstate(all="ignore")
def _scale_mx(x, emax, mantissa_bits, top, scale_layout="row", scale_rule="floor"):
    blocks, finite = _finite_blocks(x, 32)
    largest = np.abs(blocks).max(-1)
    if scale_rule == "rceil":
        exponents = np.searchsorted(E8M0_VALUES[:-1], largest / np.float32(top), "left")
    else:
        half = 1 << (22 - mantissa_bits) if scale_rule == "even" else 0
        exponents = np.maximum(((largest.view(np.uint32).astype(np.int64) + half) >> 23) - emax, 0)
    scaled = (blocks / E8M0_VALUES[exponents][..., None]).reshape(x.shape)
    return scaled, _stored(np.where(finite, exponents, 0xFF).astype(np.uint8), scale_layout, E8M0)


def quantize_mxfp4(x, **options):
    scaled, scales = _scale_mx(x, 2, 1, 6, **options)
    return encode_e2m1(scaled), scales


def quantize_mxfp8(x, **options):
    scaled, scales = _scale_mx(x, 8, 3, 448, **options)
    return encode_fp8(scaled, E4M3), scales


@np.errstate(all="ignore")
def dequantize_mxfp4(data, scales, *, scale_layout="row", dtype=None):
    values = decode_e2m1(data) if data.dtype == torch.uint8 else decode_fp8(data)
    scales = _loaded(scales, scale_layout, (*values.shape[:-1], values.shape[-1] // 32))
    return torch.tensor(values * E8M0_VALUES[scales.numpy()].repeat(32, -1)).to(dtype or BF16)


dequantize_mxfp8 = dequantize_mxfp4


def _block_maxima(magnitudes, size, axis):
    """The last block may be partial, and NaN spreads."""
    length = magnitudes.shape[axis]
    return np.maximum.reduceat(magnitudes, np.arange(0, length, size), axis) if length else magnitudes


def _spread(per_block, size, length, axis):
    return per_block.take(np.arange(length) // size, axis)


@np.errstate(all="ignore")
def quantize_block_scaled(x, block_size=32, *, encoding="e2m1"):
    values = x.float().numpy().reshape(-1)
    largest = _block_maxima(np.abs(values), block_size, 0)
    scales = np.where(np.isfinite(largest), np.maximum(largest / np.float32(6), np.float32(1e-12)), np.float32("nan"))
    divisors = _spread(scales, block_size, len(values), 0)
    scaled = np.where(np.isnan(divisors), np.float32(0), values / divisors)
    if encoding == "int":
        return torch.tensor((np.rint(scaled.clip(-6, 6)) + 6).astype(np.uint8)), torch.tensor(scales)
    return encode_e2m1(np.pad(scaled, (0, len(scaled) % 2))), torch.tensor(scales)


@np.errstate(all="ignore")
def dequantize_block_scaled(data, scales, shape, block_size=32, *, encoding="e2m1", dtype=None):
    count = math.prod(shape)
    values = data.numpy().astype(np.float32) - np.float32(6) if encoding == "int" else decode_e2m1(data)[:count]
    return torch.tensor(values * _spread(scales.numpy(), block_size, count, 0)).view(shape).to(dtype or BF16)


def _fp8_width(x, block):
    return max(x.shape[-1], 1) if block == "row" else 128


def _fp8_scales(scales, tiled, scale_layout):
    scales = torch.tensor(np.ascontiguousarray(scales))
    if scale_layout == "row":
        return scales
    if tiled:
        return scales.new_empty(scales.mT.shape).mT.copy_(scales)
    rows, columns = math.prod(scales.shape[:-1]), scales.shape[-1]
    return scales.new_zeros(columns, rows + -rows % 4).T[:rows].copy_(scales.view(rows, columns))


@np.errstate(all="ignore")
def quantize_fp8(x, *, block="1x128", scale_layout="row", scale_format="fp32", eps=0.0, dtype=None):
    dtype, tiled, values = dtype or E4M3, block == "128x128", x.float().numpy()

    def per_row(per_block):
        return _spread(per_block, 128, x.shape[-2], -2) if tiled else per_block

    width = _fp8_width(x, block)
    largest = _block_maxima(np.abs(values), width, -1)
    largest = np.maximum(_block_maxima(largest, 128, -2) if tiled else largest, np.float32(eps))
    factors = np.where(largest == 0, np.float32(1), FP8_VALUES[dtype][-1] / largest)
    factors = np.where(np.isinf(factors), np.float32(float.fromhex("0x1.FEp127")), factors)
    if scale_format != "fp32":
        factors = np.ldexp(np.float32(0.5), np.frexp(factors)[1])
    factors = np.where(np.isfinite(largest), factors, np.float32("nan"))
    spread = _spread(per_row(factors), width, x.shape[-1], -1)
    data = encode_fp8(np.where(np.isnan(spread), np.float32(0), values * spread), dtype)
    scales = np.where(np.isnan(factors), np.float32("nan"), np.float32(1) / factors)
    if scale_format != "ue8m0":
        return data, _fp8_scales(scales, tiled, scale_layout)
    exponents = per_row(scales).view(np.uint32) >> 23
    words = np.zeros((*exponents.shape[:-1], -(-exponents.shape[-1] // 4)), dtype=np.uint32)
    for j in range(exponents.shape[-1]):
        words[..., j // 4] |= exponents[..., j] << np.uint32(8 * (j % 4))
    return data, _fp8_scales(words.view(np.int32), False, scale_layout)


def quantize_fp8_transposed(x, **options):
    return quantize_fp8(x.mT.contiguous(), **options)


def quantize_fp8_dual(x, **options):
    return *quantize_fp8(x, **options), *quantize_fp8_transposed(x, **options)


def _fp8_factors(data, scales, block="1x128", scale_format="fp32"):
    width = _fp8_width(data, block)
    scales, blocks = scales.numpy(), np.arange(-(-data.shape[-1] // width))
    if scale_format == "ue8m0":
        scales = E8M0_VALUES[(scales[..., blocks // 4] >> 8 * (blocks % 4)) & 0xFF]
    elif block == "128x128":
        scales = _spread(scales, 128, data.shape[-2], -2)
    return _spread(scales.reshape(*data.shape[:-1], len(blocks)), width, data.shape[-1], -1)


@np.errstate(all="ignore")
def dequantize_fp8(data, scales, *, block="1x128", scale_layout="row", scale_format="fp32", dtype=None):
    return torch.tensor(decode_fp8(data) * _fp8_factors(data, scales, block, scale_format)).to(dtype or BF16)


@np.errstate(all="ignore")
def fp8_linear(x, x_scales, weight, weight_scales, weight_block="128x128"):
    """The product in fp64, and the sum of its terms' magnitudes."""
    x = torch.tensor(decode_fp8(x).astype(np.float64) * _fp8_factors(x, x_scales))
    weight = torch.tensor(decode_fp8(weight).astype(np.float64) * _fp8_factors(weight, weight_scales, weight_block))
    return x @ weight.T, x.abs() @ weight.abs().T


@np.errstate(all="ignore")
def nvfp4_linear(x, data, scales, global_scale, bias=None, *, inverse_global_scale=False):
    """The product in fp64, and the sum of its terms' magnitudes."""
    g = float(_multiplier(global_scale, inverse_global_scale))
    return _linear(x, decode_e2m1(data) * (np.repeat(decode_fp8(scales).astype(np.float64), 16, -1) * g), bias)


@np.errstate(all="ignore")
def mxfp4_linear(x, data, scales, bias=None):
    exponents = np.repeat(scales.view(torch.uint8).numpy().astype(np.float64), 32, -1)
    return _linear(x, decode_e2m1(data) * np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127)), bias)


@np.errstate(all="ignore")
def w4a8_linear(x, x_scales, data, scales, global_scale=None, bias=None, *, inverse_global_scale=False):
    """The product in fp64, the most that a partial sum reaches, and how many truncations of that size may add up."""
    scale_bytes = scales.view(torch.uint8).numpy().astype(np.int64)
    if global_scale is None:
        top = scale_bytes.max(-1, initial=0)
        unrounded = decode_e2m1(data) * np.repeat(2.0 ** (scale_bytes - top[:, None] + 6), 32, -1)
        factors = np.where(top == 255, np.nan, 2.0 ** (top - 133))
    else:
        unrounded = decode_e2m1(data) * np.repeat(E4M3_VALUES[scale_bytes.clip(max=0x7E)], 16, -1) / 8
        g = float(_multiplier(global_scale, inverse_global_scale))
        factors = np.where((scale_bytes > 0x7E).any(-1), np.nan, 8 * g)
    weight = torch.tensor(np.copysign(E4M3_VALUES[nearest_code(np.abs(unrounded), E4M3_VALUES)], unrounded)).double()
    rows = torch.tensor(decode_fp8(x)).double()
    factors = torch.tensor(factors) * (x_scales.double() if x.shape[-1] else 1)
    sums, bias = rows @ weight.T, 0 if bias is None else bias.double()
    # On its way to its end, a sum of terms in random order strays by three times their norm once in 10^7.
    peak = sums.abs() + 3 * (rows.square() @ weight.square().T).sqrt()
    # The sum is truncated once for each 32 terms. So is each term, toward zero, so opposite signs offset each other.
    signs, terms = rows.sign() @ weight.sign().T, rows.sign().abs() @ weight.sign().abs().T
    return sums * factors + bias, peak * factors.abs(), x.shape[-1] / 32 + signs.abs() + 3 * terms.sqrt()


@np.errstate(all="ignore")
def fp8_weight_linear(x, weight, scales, bias=None):
    by_block = scales.numel() > 1 and scales.shape != (len(weight), 1)
    factors = _fp8_factors(weight, scales, "128x128") if by_block else scales.numpy()
    return _linear(x, decode_fp8(weight).astype(np.float64) * factors, bias)


def _linear(x, weight, bias):
    x, weight = x.double(), torch.tensor(weight)
    bias = torch.zeros(len(weight)) if bias is None else bias.double()
    return x @ weight.T + bias, x.abs() @ weight.abs().T + bias.abs()
