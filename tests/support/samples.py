"""The table of sample inputs for every op, and the builder behind it.

Each new dtype, width, alignment or option costs a kernel compile, so tests stay with the default
width unless the width is their subject.
"""

import math
from dataclasses import dataclass

import format_oracles
import torch
from tensors import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    FP64,
    channels_last,
    cropped,
    lay_out,
    misaligned,
    moved,
    permuted,
    randn,
    sliced,
    transposed,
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
# Fused ops are composed, so slow tests take each producer and each of the later formats once.
_SPARED = {*FUSED[3:], "rms_norm_fp8_dual"} - {"rms_norm_mxfp4", "swiglu_mxfp8", "fused_add_rms_norm_fp8"}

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
    elif name in BACKWARD_OPS:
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


@dataclass(frozen=True)
class Sample:
    op: str
    id: str
    options: dict

    def make(self, device):
        """Fresh `(args, kwargs)`, with the same values on every call and device."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            return make_inputs(self.op, device, **self.options)


_EVERY_OP = {
    "bf16": {},
    "fp16-misaligned": dict(dtype=FP16, layout=misaligned),
    "fp32-sliced": dict(dtype=FP32, layout=sliced),
    "fp64": dict(dtype=FP64),
    "transposed": dict(layout=transposed),
    "permuted": dict(layout=permuted),
}
_ROWS = {**_EVERY_OP, "many-rows": dict(shape=(MANY_ROWS, WIDTH)), "empty": dict(shape=(3, 0, WIDTH))}
_NORM = {"no-weight": dict(weight=None), "gemma": dict(weight=FP32, weight_offset=1.0, eps=1e-5)}
_ADD = {"fp32-residual": dict(residual=FP32)}
_ODD = {"odd-width": dict(shape=(5, 127))}
_NVFP4 = {"swizzled": dict(shape=(5, 80), scale_layout="swizzled")}
_INVERSE = {"inverse": dict(inverse_global_scale=True), "fp32-inverse": dict(dtype=FP32, inverse_global_scale=True)}
_ROPE = {
    **_EVERY_OP,
    "packed": dict(shape=(5, 4, WIDTH)),
    "many-rows": dict(shape=(MANY_ROWS // 4 + 1, 4, WIDTH)),
    "no-k-heads": dict(k_heads=0),
    "empty": dict(shape=(2, 4, 0, WIDTH)),
}
_COMPUTED = {
    "half-partial": dict(interleaved=False, rotary_dim=32, base=500000.0, positions=torch.int32),
    "inv-freq": dict(inv_freq=FP32, scale=1.25),
}
_TABLE = {
    "interleaved-partial": dict(interleaved=True, pairs=16, positions=torch.int32),
    "no-positions": dict(positions=None, table=BF16),
}
_FEW = {id: _ROWS[id] for id in ("bf16", "fp16-misaligned", "fp64", "many-rows")}
_MSE = {"mse": dict(shape=(5, 80), scale_layout="swizzled", scale_rule="mse")}
_SWIZZLED = dict(shape=(5, 96), scale_layout="swizzled")
_MX = {
    "swizzled-even": dict(**_SWIZZLED, scale_rule="even"),
    "fp32-sliced-rceil": dict(dtype=FP32, layout=sliced, scale_rule="rceil"),
}
_MX_DECODER = {"fp32-swizzled": dict(**_SWIZZLED, dtype=FP32)}
_PACKED = dict(shape=(5, 130), scale_layout="column", scale_format="ue8m0", fp8=E5M2)
_EXPERTS = dict(shape=(2, 129, 130), block="128x128", scale_layout="column", scale_format="pow2")
_FP8 = {"packed-column": _PACKED, "experts": _EXPERTS}
_BY_ROW = {"by-row": dict(shape=(2, 3, 1043), block="row")}
_BLOCKS = {
    "odd-int": dict(shape=(5, 127), dtype=FP32, block_size=16, encoding="int"),
    "long-blocks": dict(shape=(7, 2571), block_size=8192),
}
_FEWEST = {id: _ROWS[id] for id in ("bf16", "fp64")}
_INNER = {"inner": dict(shape=(2, 37, 3, 8), dim=1), "long-inner": dict(shape=(4099, 3), dtype=FP32, dim=-2)}
_POOL = {
    "bf16": {},
    "fp64": dict(dtype=FP64),
    "fp16-channels-last": dict(shape=(2, 20, 3, 5), dtype=FP16, layout=channels_last),
    "empty-maps": dict(shape=(2, 3, 0, 4)),
}
_QK = _FEWEST | {
    "gemma-partial": dict(shape=(5, 3, 80), pairs=10, positions=None, layout=permuted, **_NORM["gemma"]),
}


def _fused(producer, format, by_row=_BY_ROW):
    norm = {} if producer == "swiglu" else dict(weight=FP32, weight_offset=1.0, eps=1e-5)
    add = dict(residual=FP32) if producer == "fused_add_rms_norm" else {}
    own = dict(**_PACKED, amax_eps=3.0) if format == "fp8" else dict(**_SWIZZLED, scale_rule="rceil")
    usual = {"bf16": {}, "every-option": dict(dtype=FP16, **norm, **add, **own), "many-rows": _ROWS["many-rows"]}
    return usual | by_row if format == "fp8" else usual


_OPTIONS = {
    "rms_norm": _ROWS | _NORM | _ODD,
    "fused_add_rms_norm": _ROWS | _NORM | _ADD | _ODD,
    "rms_norm_add": _ROWS | _NORM | _ODD,
    "fused_add_rms_norm_inplace": _ROWS | _NORM | _ADD | _ODD,
    "swiglu": _ROWS | _ODD,
    "geglu": _FEW,
    "apply_rope": _ROPE | _COMPUTED,
    "apply_rope_inplace": _ROPE | _COMPUTED,
    "apply_rope_table": _ROPE | _TABLE,
    "apply_rope_table_inplace": _ROPE | _TABLE,
    "nvfp4_global_scale": _ROWS | _ODD,
    "quantize_nvfp4": _ROWS | _NVFP4 | _MSE,
    "dequantize_nvfp4": _ROWS | _NVFP4 | _INVERSE,
    "rms_norm_nvfp4": _ROWS | _NORM | _NVFP4,
    "fused_add_rms_norm_nvfp4": _ROWS | _NORM | _ADD | _NVFP4,
    "swiglu_nvfp4": _ROWS | _NVFP4 | _MSE,
    "quantize_mxfp4": _FEW | _MX,
    "quantize_mxfp8": _FEW | _MX,
    "dequantize_mxfp4": _FEW | _MX_DECODER,
    "dequantize_mxfp8": _FEW | _MX_DECODER,
    "quantize_fp8": _FEW | _FP8 | _BY_ROW,
    "quantize_fp8_transposed": _FEW | _FP8,
    "quantize_fp8_dual": _FEW | _FP8,
    "dequantize_fp8": _FEW | _FP8 | _BY_ROW,
    "quantize_block_scaled": _FEW | _BLOCKS,
    "dequantize_block_scaled": _FEW | _BLOCKS,
    **{name: _fused(*name.rsplit("_", 1)) for name in FUSED[3:]},
    **{f"{producer}_fp8_dual": _fused(producer, "fp8", by_row={}) for producer in PRODUCERS},
    "lp_normalize": _FEW | _INNER | {"l1-eps": dict(p=1, eps=100.0, layout=transposed)},
    "l2_normalize_faithful": _FEWEST | _INNER | {"empty": _ROWS["empty"]},
    "global_avg_pool": _POOL | {"many-rows": dict(shape=(43, 1001, 7, 7))},
    "global_max_pool": _POOL | {"long-maps": dict(shape=(1, 2, 70001)), "fp16-misaligned": _ROWS["fp16-misaligned"]},
    "global_lp_pool": _POOL | {"cropped-l3": dict(shape=(2, 3, 4, 5), dtype=FP32, layout=cropped, p=3)},
    "qk_norm_rope": _QK | {"fp16-misaligned": dict(dtype=FP16, interleaved=True, k_heads=0, layout=misaligned)},
    "fp8_linear": {
        "bf16": {},
        "fp16-misaligned": _ROWS["fp16-misaligned"],
        "ragged-column": dict(shape=(5, 130), dtype=FP32, outputs=131, scale_layout="column"),
        "ragged-by-row": dict(shape=(5, 130), outputs=131, weight_layout="column", weight_block="1x128"),
    },
    "nvfp4_linear": {
        **_FEWEST,
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], bias=FP16),
        "ragged-fp32-bias": dict(shape=(40, 256), outputs=131, bias=FP32),
        "many-rows": dict(shape=(401, WIDTH), bias=BF16),
        "empty": _ROWS["empty"],
        **_INVERSE,
    },
    "mxfp4_linear": {
        **_FEWEST,
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], bias=FP16),
        "ragged-bytes": dict(shape=(40, 96), outputs=131, bias=FP32, scale_bytes=True),
        "empty": _ROWS["empty"],
    },
    "fp8_weight_linear": {
        **_FEWEST,
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], bias=FP16, scaled_by="channel"),
        "ragged-blocks": dict(shape=(5, 272), outputs=131, bias=FP32),
        "odd-by-tensor": dict(shape=(40, 99), outputs=131, scaled_by="tensor"),
        "empty": _ROWS["empty"],
    },
    "w4a8_linear": {
        "bf16": {},
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], inverse_global_scale=True),
        "ragged-mxfp4": dict(shape=(140, 192), format="mxfp4", outputs=131, bias=FP32, scale_bytes=True),
        "fp32-short-rows": dict(shape=(5, 96), dtype=FP32, format="mxfp4"),
        "empty": _ROWS["empty"],
    },
    "fused_linear": {
        **_FEWEST,
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], plain=True, activation="geglu", weight_offset=1.0),
        "one-row": dict(shape=(1, WIDTH)),
        "three-plain": dict(shape=(5, 256), plain=True, outputs=(64, 16, 19), activation=None, bias=None, eps=0.1),
        "fp32-bare": dict(
            dtype=FP32, plain=True, outputs=(48,), activation=None, bias=None, norm=False, residual=False
        ),
        "inverse": dict(outputs=(48, 16), activation=None, bias=FP32, norm=False, inverse_global_scale=True),
        "mxfp4": dict(format="mxfp4"),
        "fp8": dict(shape=(3, 256), format="fp8", outputs=(136, 16), activation=None),
        "many-rows": dict(shape=(401, WIDTH)),
        "empty": _ROWS["empty"],
    },
    "decode_attention": {
        **_FEWEST,
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], interleaved=True, pairs=16, softcap=2.0, weight_offset=1.0),
        "bare": dict(shape=(3, 2, 1, 64), bare=True, scale=0.25),
        "shared-ring": dict(shared=True, window=5, slots=7, counts=torch.int32),
        "fp32-odd-width": dict(shape=(2, 4, 3, 10), dtype=FP32, k_heads=1),
        "empty": dict(shape=(0, 4, 3, WIDTH)),
    },
    "decode_gated_delta": {
        **_FEWEST,
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], weight=FP32, eps=0.01),
        "fp32-three-heads": dict(shape=(3, 3, 16, 16), dtype=FP32, k_heads=1, taps=2),
        "odd-sizes": dict(shape=(2, 2, 6, 10)),
        "empty": dict(shape=(0, 4, 32, 64)),
    },
    "sample_tokens": {
        **_FEWEST,
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], temperature=2.0, top_k=5),
        "greedy": dict(shape=(5, 127), greedy=True),
        "every-filter": dict(shape=(9, 5003), dtype=FP32, temperature=0.7, top_k=200, top_p=0.6, min_p=0.02),
        "many-rows": dict(shape=(1001, WIDTH)),
        "empty": _ROWS["empty"],
    },
    "route_tokens": {
        **_FEW,
        "many-rows": dict(shape=(1001, WIDTH)),
        "every-option": dict(
            shape=(9, 160), bias=FP32, score="sigmoid", groups=8, top_groups=3, scale=2.5, weights=FP32
        ),
        "fp32-unnormalized": dict(shape=(5, 60), dtype=FP32, renormalize=False, layout=transposed),
        "empty": _ROWS["empty"],
    },
    "experts_mlp": {
        **_FEWEST,
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], format="mxfp4", activation="clamped_swiglu", limit=1.5),
        "one-row": dict(shape=(1, WIDTH)),
        "fp32-fp8": dict(shape=(5, 136), dtype=FP32, format="fp8", inner=24, bias=None, activation="geglu"),
        "empty": _ROWS["empty"],
    },
    "sweep_fp4": {
        **_FEWEST,
        "fp16-misaligned": dict(**_ROWS["fp16-misaligned"], format="mxfp4"),
        "fp32-wide": dict(shape=(33, 560), dtype=FP32),
        "many-rows": dict(shape=(1001, WIDTH)),
        "empty": _ROWS["empty"],
    },
    "_rms_norm_backward": _FEWEST
    | {
        "many-rows": dict(shape=(2503, 1024), residual=FP32, **_NORM["gemma"]),
        "wide-no-weight": dict(shape=(2, 20001), dtype=FP16, residual=None, weight=None),
        "empty": _ROWS["empty"],
    },
    "_swiglu_backward": _FEWEST | {"transposed": _ROWS["transposed"]},
    "_geglu_backward": _FEWEST,
    "_lp_normalize_backward": _FEWEST | {"inner-l1-eps": dict(shape=(2, 5, 8), p=1, dim=1, eps=4.0)},
    "_apply_rope_backward": _FEWEST | {"inv-freq": dict(**_COMPUTED["inv-freq"], interleaved=False, pairs=16)},
    "_apply_rope_table_backward": _FEWEST | {"interleaved-partial": _TABLE["interleaved-partial"]},
    "_qk_norm_rope_backward": _QK | {"empty": _ROPE["empty"]},
    **{name: _FEWEST | {"vocabulary": dict(shape=(3, 128256)), "empty": _ROWS["empty"]} for name in LOSS_OPS},
}

# The first sample of each op is a plain bf16 one.
SAMPLES = {op: [Sample(op, id, options) for id, options in table.items()] for op, table in _OPTIONS.items()}
# Only autograd and a patched model's loss call these. They have no typed function, and are in none of the lists below.
BACKWARD_OPS = [op for op in SAMPLES if op.startswith("_")]
BACKWARD_SAMPLES = [sample for op in BACKWARD_OPS for sample in SAMPLES[op]]
OPS = [op for op in SAMPLES if op not in BACKWARD_OPS]
CORE_OPS = [op for op in OPS if op not in _SPARED]
# The products may call cuBLAS, and copy the operands that do not suit it or their kernel.
PRODUCTS = ["fp8_linear", *PACKED_PRODUCTS, "w4a8_linear", "fused_linear", "experts_mlp"]
# These share a row's work among blocks or warps, for which they may take scratch memory and further launches.
SPLITTING_OPS = ["decode_attention", "decode_gated_delta", "sample_tokens", "sweep_fp4"]
# One launch, which allocates nothing but the outputs. A norm before both FP8 layouts takes two, and a float a row.
KERNEL_OPS = [op for op in OPS if op not in PRODUCTS + SPLITTING_OPS]
# Their usual calls run kernels of ours alone.
REPLAYED_OPS = [op for op in OPS if op != "fp8_linear"]
ALL_SAMPLES = [sample for op in OPS for sample in SAMPLES[op]]
SMALL_SAMPLES = [sample for sample in ALL_SAMPLES if sample.id != "many-rows"]


def sample_id(sample):
    return f"{sample.op}-{sample.id}"
