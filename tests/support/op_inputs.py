"""Random inputs for each op, and the names of the groups of ops that are built alike.

Each new dtype, width, alignment or option costs a kernel compile, so tests stay with the default
width unless the width is their subject.
"""

import math

import format_oracles
import torch
from tensors import (
    BF16,
    E4M3,
    FP32,
    FP64,
    lay_out,
    moved,
    randn,
    uneven,
)

NORMS = ["rms_norm", "fused_add_rms_norm", "fused_add_rms_norm_inplace"]
COMPUTED_ROPES = ["apply_rope", "apply_rope_inplace"]
TABLE_ROPES = ["apply_rope_table", "apply_rope_table_inplace"]
ROPES = COMPUTED_ROPES + TABLE_ROPES
NORMALIZERS = ["lp_normalize", "l2_normalize_faithful"]
POOLS = ["global_avg_pool", "global_max_pool", "global_lp_pool"]
HEAD_OPS = [*ROPES, "qk_norm_rope", "_apply_rope_backward", "_apply_rope_table_backward", "_qk_norm_rope_backward"]
LOSS_OPS = ["_softmax_statistics", "_cross_entropy_backward", "_cross_entropy_backward_inplace"]
PACKED_PRODUCTS = ["nvfp4_linear", "mxfp4_linear", "fp8_weight_linear"]
PRODUCERS = ["rms_norm", "fused_add_rms_norm", "swiglu"]
FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8"]
FUSED = [f"{producer}_{format}" for format in FORMATS for producer in PRODUCERS]
NVFP4_FUSED = FUSED[:3]
NVFP4_QUANTIZERS = ["quantize_nvfp4", *NVFP4_FUSED]
MX_QUANTIZERS = ["quantize_mxfp4", "quantize_mxfp8", *FUSED[3:9]]
FP8_FUSED = FUSED[9:]
TRANSPOSING = ["quantize_fp8_transposed", "quantize_fp8_dual"]
FUSED_DUALS = [f"{name}_dual" for name in FP8_FUSED]
BLOCK_SCALED = ["quantize_block_scaled", "dequantize_block_scaled"]
# The quantizers whose rows are independent, and their decoders.
QUANTIZERS = [*NVFP4_QUANTIZERS, *MX_QUANTIZERS, "quantize_fp8", *FP8_FUSED]
DECODERS = [f"dequantize_{format}" for format in FORMATS]

# The positions of the arguments that an op overwrites.
MUTATED = {
    "_cross_entropy_backward_inplace": (0,),
    "fused_add_rms_norm_inplace": (1,),
    "apply_rope_inplace": (0, 1),
    "apply_rope_table_inplace": (0, 1),
    "decode_attention": (3, 4),
    "decode_gated_delta": (4, 5),
}

WIDTH = 128
TABLE_ROWS = 50
# Kernels take other tiles from about 2^21 values up. This many rows of the default width is past that, and ragged.
MANY_ROWS = 16411
SAME = object()


def shape_for(name, tokens, width=WIDTH):
    if name == "decode_attention":
        return tokens, 4, 1, width
    if name == "decode_gated_delta":
        return tokens, 2, 16, 16
    return (tokens, 4, width) if name in HEAD_OPS + POOLS else (tokens, width)


def make_inputs(name, device, shape=None, dtype=BF16, *, layout=None, **options):
    """Random `(args, kwargs)` for an op.

    `shape` is that of x, gate, q, the logits or the decoded tensor. Options that the builders below do not take
    are the op's own, but that `fp8` stands for an FP8 quantizer's `dtype`.
    """
    if name in HEAD_OPS:
        build = _qk_norm_rope if "qk_norm" in name else _rope
        args, kwargs = build(name, device, shape or (2, 4, 3, WIDTH), dtype, **options)
    elif name in LOSS_OPS:
        args, kwargs = _loss(name, device, shape or (2, 3, WIDTH), dtype), {}
    elif name.startswith("_"):
        build = _norm_backward if name == "_rms_norm_backward" else _row_backward
        args, kwargs = build(name, device, shape or (2, 3, WIDTH), dtype, **options)
    elif name == "dequantize_nvfp4":
        args, kwargs = _nvfp4_decoder(device, shape or (2, 3, WIDTH), dtype, **options)
    elif name in PACKED_PRODUCTS:
        args, kwargs = _packed_linear(name, device, (2, 3, WIDTH) if shape is None else shape, dtype, **options)
    elif name == "w4a8_linear":
        args, kwargs = _w4a8_linear(device, (2, 3, WIDTH) if shape is None else shape, dtype, **options)
    elif name == "fused_linear":
        args, kwargs = _fused_linear(device, shape or (2, 3, WIDTH), dtype, **options)
    elif name == "decode_attention":
        args, kwargs = _attention(device, shape or (2, 4, 3, WIDTH), dtype, **options)
    elif name == "decode_gated_delta":
        args, kwargs = _gated_delta(device, shape or (2, 4, 32, 64), dtype, **options)
    elif name == "sample_tokens":
        args, kwargs = _sampling(device, shape or (2, 3, WIDTH), dtype, **options)
    elif name == "route_tokens":
        args, kwargs = _routing(device, shape or (2, 3, WIDTH), dtype, **options)
    elif name == "experts_mlp":
        args, kwargs = _experts(device, shape or (2, 3, WIDTH), dtype, **options)
    elif name == "sweep_fp4":
        args, kwargs = _sweep(device, shape or (2, 3, WIDTH), dtype, **options)
    else:
        build = _decoder if name.startswith("dequantize") else _linear if name == "fp8_linear" else _row_op
        args, kwargs = build(name, device, (2, 3, WIDTH) if shape is None else shape, dtype, **options)
    return (lay_out(layout, args) if layout else args), kwargs


def _row_op(name, device, shape, dtype, weight=SAME, residual=SAME, global_scale=0.003, fp8=None, **kwargs):
    scales_itself = name.startswith("quantize") and name != "quantize_nvfp4"
    args = [(uneven if scales_itself else randn)(shape, dtype, device)]
    if name.startswith(("swiglu", "geglu")):
        args.append(randn(shape, dtype, device))
    if name.startswith("fused_add") or name == "rms_norm_add":
        args.append(randn(shape, dtype if residual is SAME else residual, device))
    if "rms_norm" in name:
        args.append(None if weight is None else randn(shape[-1:], dtype if weight is SAME else weight, device))
    if name in NVFP4_QUANTIZERS:
        args.append(torch.tensor(global_scale, dtype=FP32).to(device))
    return tuple(args), {**kwargs, "dtype": fp8} if fp8 else kwargs


def _row_backward(name, device, shape, dtype, **kwargs):
    count, defaults = (3, {}) if name.endswith("glu_backward") else (2, dict(p=2, dim=-1, eps=0.0))
    return tuple(randn(shape, dtype, device) for _ in range(count)), defaults | kwargs


def _loss(name, device, shape, dtype):
    x, by_row = randn(shape, dtype, device), (*shape[:-1], 1)
    grad, maxima, sums = (torch.rand(by_row, dtype=torch.promote_types(dtype, FP32)) + low for low in (-0.5, 3, 1))
    others = [t.to(device) for t in (grad, torch.randint(shape[-1], by_row), maxima, sums)]
    return (x,) if name == "_softmax_statistics" else (x, *others)


def _norm_backward(name, device, shape, dtype, weight=SAME, residual=SAME, **kwargs):
    """`residual` is the dtype of x and of the gradient of h. With None, there is no such gradient."""
    (grad_y, x, weight), _ = _row_op("fused_add_rms_norm", device, shape, dtype, weight, residual or SAME)
    args = grad_y, x, weight, residual and randn(shape, x.dtype, device)
    return args, dict(eps=1e-6, weight_offset=0.0, weight_needs_grad=True) | kwargs


def _decoder(name, device, shape, dtype, fp8=None, **kwargs):
    args = getattr(format_oracles, name.removeprefix("de"))(uneven(shape), **kwargs, **({"dtype": fp8} if fp8 else {}))
    if name in BLOCK_SCALED:
        kwargs["shape"] = list(shape)
    return tuple(moved(t, device) for t in args), kwargs if dtype == BF16 else {**kwargs, "dtype": dtype}


def _linear(name, device, shape, dtype, outputs=48, scale_layout="row", weight_layout="row", **kwargs):
    x = format_oracles.quantize_fp8(uneven(shape, FP32) / 16, scale_layout=scale_layout)
    weight = format_oracles.quantize_fp8(
        uneven((outputs, shape[-1]), FP32) / 256,
        block=kwargs.get("weight_block", "128x128"),
        scale_layout=weight_layout,
    )
    return tuple(moved(t, device) for t in (*x, *weight)), kwargs if dtype == BF16 else {**kwargs, "dtype": dtype}


def _nvfp4_decoder(device, shape, dtype, **kwargs):
    *leading, width = shape
    scale_shape = (*leading, width // 16)
    if kwargs.get("scale_layout") == "swizzled":
        scale_shape = (-(-math.prod(leading) // 128) * 128, -(-width // 64) * 4)
    data = torch.randint(0, 256, (*leading, width // 2), dtype=torch.uint8)
    scales = torch.randint(0x08, 0x7F, scale_shape, dtype=torch.uint8)
    global_scale = torch.tensor(333.3 if kwargs.get("inverse_global_scale") else 0.003)
    args = (data.to(device), scales.to(device).view(E4M3), global_scale.to(device))
    return args, kwargs if dtype == BF16 else {**kwargs, "dtype": dtype}


def quantized_weight(format, device, outputs, width, scale_bytes=False, scaled_by="block", **kwargs):
    """Random data and scales, and for NVFP4 a global scale."""
    if format == "fp8":
        # All bytes but those of NaN.
        data = torch.randint(0, 127, (outputs, width), dtype=torch.uint8)
        data |= torch.randint_like(data, 2) << 7
        shape = {"block": (-(-outputs // 128), -(-width // 128)), "channel": (outputs, 1), "tensor": ()}[scaled_by]
        return data.view(E4M3).to(device), (4 * torch.rand(shape) - 11).exp2().to(device)
    weight, _ = _nvfp4_decoder(device, (outputs, width), BF16, **kwargs)
    if format == "nvfp4":
        return weight
    scales = torch.randint(116, 128, (outputs, width // 32), dtype=torch.uint8).to(device)
    return weight[0], scales if scale_bytes else scales.view(torch.float8_e8m0fnu)


def _packed_linear(name, device, shape, dtype, outputs=48, bias=None, scale_bytes=False, scaled_by="block", **kwargs):
    weight = quantized_weight(name.split("_")[0], device, outputs, shape[-1], scale_bytes, scaled_by, **kwargs)
    return (randn(shape, dtype, device), *weight, *([randn(outputs, bias, device)] if bias else [])), kwargs


def _w4a8_linear(device, shape, dtype, format="nvfp4", bias=SAME, **options):
    bias = dtype if bias is SAME else bias
    (_, *weight), kwargs = _packed_linear(f"{format}_linear", device, shape, BF16, bias=bias, **options)
    if format == "mxfp4":
        weight.insert(2, None)
    x = (moved(t, device) for t in format_oracles.quantize_fp8(randn(shape, FP32, "cpu"), block="row"))
    return (*x, *weight), kwargs if dtype == BF16 else {**kwargs, "dtype": dtype}


def _fused_linear(device, shape, dtype, outputs=(48, 48), plain=False, bias=SAME, norm=True, residual=True, **kwargs):
    kwargs, width = {"activation": "swiglu", **kwargs}, shape[-1]
    format, scaled_by = kwargs.pop("format", "nvfp4"), kwargs.pop("scaled_by", "block")
    if plain:
        matrices = [[randn((count, width), dtype, device) / 8 for count in outputs], [], []]
    elif format != "nvfp4":
        weights = [quantized_weight(format, device, count, width, scaled_by=scaled_by) for count in outputs]
        matrices = [*map(list, zip(*weights, strict=True)), []]
    else:
        inverse = dict(inverse_global_scale=kwargs.get("inverse_global_scale"))
        data, scales, g = zip(*(_nvfp4_decoder(device, (n, width), BF16, **inverse)[0] for n in outputs), strict=True)
        matrices = [list(data), list(scales), [each / (2 + at) for at, each in enumerate(g)]]
    biases = [randn(count, dtype if bias is SAME else bias, device) for count in outputs] if bias else []
    norm_weight = randn(width, dtype, device) if norm else None
    result = (*shape[:-1], outputs[0] if kwargs["activation"] else sum(outputs))
    residual = randn(result, dtype, device) if residual else None
    return (randn(shape, dtype, device), *matrices, biases, norm_weight, residual), kwargs


def _attention(
    device, shape, dtype, k_heads=2, slots=9, pairs=0, counts=torch.int64, shared=False, bare=False, **kwargs
):
    """With `shared`, all sequences have one length, start and table. With a `window`, the cache has wrapped."""
    batch, heads, tokens, width = shape
    new = [randn((batch, count, tokens, width), dtype, device) for count in (heads, k_heads, k_heads)]
    caches = [randn((batch, k_heads, slots, width), dtype, device) for _ in range(2)]
    sequences = 1 if shared else batch
    lengths = torch.randint(2, slots - tokens + 1, (sequences,), dtype=counts) + (
        3 * slots if "window" in kwargs else 0
    )
    if bare:
        return (*new, *caches, lengths.to(device)), kwargs
    starts, angles = torch.randint_like(lengths, 3), 3 * torch.randn(sequences, tokens, pairs or width // 2)
    by_sequence = [t.to(device) for t in (lengths, starts, angles.cos(), angles.sin())]
    weights = [randn(size, dtype, device) for size in (width, width, heads)]
    return (*new, *caches, *by_sequence, *weights), {"interleaved": False, **kwargs}


def _gated_delta(device, shape, dtype, k_heads=2, taps=4, weight=SAME, **kwargs):
    """`shape` is the state's."""
    batch, heads, key_dim, value_dim = shape
    channels = 2 * k_heads * key_dim + heads * value_dim
    new = [randn((batch, width), dtype, device) for width in (channels, heads * value_dim, heads, heads)]
    states = randn((batch, channels, taps), dtype, device), randn(shape, torch.promote_types(dtype, FP32), device) / 4
    weights = [
        randn(each, dtype if weight is SAME else weight, device) for each in ((channels, taps), heads, heads, value_dim)
    ]
    return (*new, *states, weights[0], weights[1] - 1, *weights[2:]), kwargs


def _sampling(device, shape, dtype, greedy=False, **kwargs):
    noise = [] if greedy else [torch.empty(shape).exponential_().to(device)]
    return (2 * randn(shape, dtype, device), *noise), kwargs


def _routing(device, shape, dtype, top_k=4, bias=None, weights=None, **kwargs):
    biases = [randn(shape[-1:], bias, device) / 8] if bias else []
    return (2 * randn(shape, dtype, device), top_k, *biases), {**kwargs, "dtype": weights} if weights else kwargs


def _stack(format, device, dtype, count, outputs, width, **options):
    """Data, scales and global scales, or fewer. Each expert's products are of about the size of its input."""
    if format == "plain":
        return [randn((count, outputs, width), dtype, device) / max(width, 1) ** 0.5]
    data, scales, *_ = zip(
        *(quantized_weight(format, "cpu", outputs, width, **options) for _ in range(count)), strict=True
    )
    data, scales = (
        torch.stack([bits.view(torch.uint8) for bits in each]).view(each[0].dtype) for each in (data, scales)
    )
    size, stack = max(width, 1) ** -0.5, [data, scales]
    if format == "nvfp4":
        global_scales = (torch.rand(count) + 0.5) * size / 300
        stack.append(1 / global_scales if options.get("inverse_global_scale") else global_scales)
    elif format == "mxfp4":
        scales.view(torch.uint8).sub_(round(-math.log2(size)))
    else:
        scales.mul_(3 * size)
    return [each.to(device) for each in stack]


def _experts(
    device, shape, dtype, format="nvfp4", experts=4, top_k=2, inner=64, bias=SAME, index=torch.int64, scaled_by="block",
    **kwargs,
):  # fmt: skip
    sizes = [(inner, shape[-1]), (inner, shape[-1]), (shape[-1], inner)]
    options = dict(scaled_by=scaled_by, inverse_global_scale=kwargs.get("inverse_global_scale"))
    stacks = [_stack(format, device, dtype, experts, *each, **options) for each in sizes]
    lists = [*map(list, zip(*stacks, strict=True)), [], []][:3]
    biases = [randn((experts, count), dtype if bias is SAME else bias, device) for count, _ in sizes] if bias else []
    weights, indices = torch.rand(*shape[:-1], experts).topk(top_k)
    routing = indices.to(device, index), weights.to(device, dtype)
    return (randn(shape, dtype, device), *routing, *lists, biases), kwargs


def _sweep(device, shape, dtype, **kwargs):
    width = shape[-1]
    # What lies below the diagonal must be ignored.
    factor = torch.randn(width, width) / (4 * width**0.5) + torch.diag(torch.rand(width) + 0.5)
    return (20 * randn(shape, dtype, device), factor.to(device)), kwargs


def _rope(name, device, shape, dtype, k_heads=2, positions=torch.int64, table=FP32, inv_freq=None, pairs=0, **kwargs):
    q, k = randn(shape, dtype, device), randn((shape[0], k_heads, *shape[2:]), dtype, device)
    tokens = (shape[0], *shape[2:-1])
    pairs = pairs or shape[-1] // 2
    if positions is not None:
        positions = torch.randint(0, TABLE_ROWS, tokens, dtype=positions).to(device)
    if "table" in name:
        angles = 3 * torch.randn(*(tokens if positions is None else (TABLE_ROWS,)), pairs, dtype=FP64)
        cos, sin = angles.cos().to(table).to(device), angles.sin().to(table).to(device)
        return (q, k, cos, sin, positions), {"interleaved": False, **kwargs}
    if inv_freq is None:
        return (q, k, positions), kwargs
    return (q, k, positions, 10000.0, torch.rand(pairs, dtype=FP64).to(inv_freq).to(device)), kwargs


def _qk_norm_rope(name, device, shape, dtype, weight=SAME, k_weight=SAME, **options):
    (q, k, *angles), kwargs = _rope("apply_rope_table", device, shape, dtype, **options)
    weight = dtype if weight is SAME else weight
    weights = [randn(shape[-1:], each, device) for each in (weight, weight if k_weight is SAME else k_weight)]
    if name == "qk_norm_rope":
        return (q, k, *weights, *angles), kwargs
    grads = [randn(t.shape, dtype, device) for t in (q, k)]
    return (*grads, q, k, *weights, *angles), dict(eps=1e-6, weight_offset=0.0) | kwargs
