"""The table of sample inputs for every op, and the lists of ops that come from it."""

from dataclasses import dataclass

import torch
from op_inputs import FUSED, LOSS_OPS, MANY_ROWS, PACKED_PRODUCTS, PRODUCERS, WIDTH, make_inputs
from tensors import (
    BF16,
    E5M2,
    FP16,
    FP32,
    FP64,
    channels_last,
    cropped,
    misaligned,
    permuted,
    sliced,
    transposed,
)

# Fused ops are composed, so slow tests take each producer and each of the later formats once.
_SPARED = {*FUSED[3:], "rms_norm_fp8_dual"} - {"rms_norm_mxfp4", "swiglu_mxfp8", "fused_add_rms_norm_fp8"}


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
