"""Bad arguments are refused alike by the real and the fake op, by name, before anything changes."""

import math

import pytest
import torch
from op_inputs import (
    BLOCK_SCALED,
    COMPUTED_ROPES,
    FP8_FUSED,
    FUSED,
    FUSED_DUALS,
    MUTATED,
    MX_QUANTIZERS,
    NORMALIZERS,
    NORMS,
    NVFP4_QUANTIZERS,
    POOLS,
    ROPES,
    TABLE_ROPES,
    TRANSPOSING,
    WIDTH,
    make_inputs,
)
from samples import BACKWARD_OPS, OPS
from tensors import E4M3, E5M2, FP16, FP32, map_tensors, tensors_in
from torch._subclasses.fake_tensor import FakeTensorMode
from verify import assert_same_bits, op, snapshot

ALL_NORMS = [*NORMS, *(name for name in FUSED + FUSED_DUALS if "norm" in name)]
ADD_NORMS = [name for name in ALL_NORMS if "add" in name]
SWIGLUS = [name for name in OPS if name.startswith(("swiglu", "geglu"))]
DECODER, QK, PRODUCT = ["dequantize_nvfp4"], ["qk_norm_rope"], ["nvfp4_linear", "mxfp4_linear"]
ROW_BACKWARDS = ["_rms_norm_backward", "_swiglu_backward", "_geglu_backward", "_lp_normalize_backward"]
MX_DECODERS = ["dequantize_mxfp4", "dequantize_mxfp8"]
FP8_PLAIN = ["quantize_fp8", *TRANSPOSING]
FP8_PRODUCED = FP8_FUSED + FUSED_DUALS
FP8_DECODER, BLOCK_DECODER, LINEAR = ["dequantize_fp8"], ["dequantize_block_scaled"], ["fp8_linear"]
ONE_TENSOR = ["quantize_mxfp4", "quantize_mxfp8", *FP8_PLAIN, "quantize_block_scaled"]
FUSED_PRODUCT, ATTENTION, SAMPLER = ["fused_linear"], ["decode_attention"], ["sample_tokens"]
FP8_WEIGHT = ["fp8_weight_linear"]
DELTA = ["decode_gated_delta"]
DELTA_TENSORS = "qkv", "z", "a", "b", "conv_state", "state", "conv_weight", "a_log", "dt_bias", "norm_weight"
PLAIN = dict(plain=True, activation=None, residual=False)
OTHER_DECODERS = MX_DECODERS + FP8_DECODER + BLOCK_DECODER


def cast(dtype):
    return lambda t: t.to(dtype)


def zeros(*shape):
    return lambda t: torch.zeros(shape, device=t.device).to(t.dtype)


def expand(t):
    return t[:1].expand_as(t)


def last(change):
    return lambda tensors: [*tensors[:-1], change(tensors[-1])]


def case(ops, id, error, changes, **options):
    """`changes` maps arguments to a value or to a function of the valid one. The first is to blame."""
    return [pytest.param(name, error, changes, options, id=f"{name}-{id}") for name in ops]


CASES = [
    *case(["rms_norm", "rms_norm_nvfp4", "quantize_nvfp4", "nvfp4_global_scale"], "int", TypeError, {"x": cast(int)}),
    *case(["rms_norm", "quantize_nvfp4"], "fp8", TypeError, {"x": cast(E4M3)}),
    *case(["rms_norm", "rms_norm_nvfp4"], "scalar", ValueError, {"x": zeros()}, weight=None),
    *case(["quantize_nvfp4"], "scalar", ValueError, {"x": zeros()}),
    *case(ADD_NORMS, "int", TypeError, {"x": cast(int), "residual": cast(int)}),
    *case(ADD_NORMS, "residual-dtype", TypeError, {"residual": cast(FP16)}),
    *case(ADD_NORMS, "residual-narrower", TypeError, {"residual": cast(FP16)}, dtype=FP32),
    *case(ADD_NORMS, "residual-broadcast", ValueError, {"residual": zeros(1, 3, WIDTH)}),
    *case(ADD_NORMS, "residual-flat", ValueError, {"residual": zeros(6, WIDTH)}),
    *case(ALL_NORMS, "weight-int", TypeError, {"weight": cast(int)}),
    *case(ALL_NORMS, "weight-short", ValueError, {"weight": zeros(WIDTH - 1)}),
    *case(ALL_NORMS, "weight-broadcast", ValueError, {"weight": zeros(1)}),
    *case(ALL_NORMS, "weight-rank", ValueError, {"weight": zeros(1, WIDTH)}),
    *case(ALL_NORMS + QK, "eps-negative", ValueError, {"eps": -1e-6}),
    *case(ALL_NORMS + QK, "eps-nan", ValueError, {"eps": math.nan}),
    *case(SWIGLUS, "int", TypeError, {"gate": cast(int), "up": cast(int)}),
    *case(SWIGLUS, "up-dtype", TypeError, {"up": cast(FP32)}),
    *case(SWIGLUS, "up-broadcast", ValueError, {"up": zeros(WIDTH)}),
    *case(NORMALIZERS + POOLS, "int", TypeError, {"x": cast(int)}),
    *case(NORMALIZERS + POOLS, "fp8", TypeError, {"x": cast(E4M3)}),
    *case(NORMALIZERS + POOLS, "scalar", ValueError, {"x": zeros()}),
    *(c for dim in (3, -4) for c in case(NORMALIZERS, f"dim-{dim}", ValueError, {"dim": dim})),
    *(c for p in (-1, 0, 3) for c in case(["lp_normalize"], f"p-{p}", ValueError, {"p": p})),
    *(c for eps in (-1e-6, math.nan) for c in case(["lp_normalize"], f"eps-{eps}", ValueError, {"eps": eps})),
    *case(POOLS, "rank-2", ValueError, {"x": zeros(2, 3)}),
    *(c for p in (-2, 0) for c in case(["global_lp_pool"], f"p-{p}", ValueError, {"p": p})),
    *case(ROPES + QK, "int", TypeError, {"q": cast(int), "k": cast(int)}),
    *case(ROPES + QK, "rank-2", ValueError, {"q": zeros(3, WIDTH), "k": zeros(3, WIDTH)}),
    *case(ROPES + QK, "rank-5", ValueError, {"q": zeros(1, 2, 4, 3, WIDTH), "k": zeros(1, 2, 2, 3, WIDTH)}),
    *case(ROPES + QK, "k-dtype", TypeError, {"k": cast(FP16)}),
    *case(ROPES + QK, "k-rank", ValueError, {"k": zeros(6, 2, WIDTH)}),
    *case(ROPES + QK, "k-batch", ValueError, {"k": zeros(1, 2, 3, WIDTH)}),
    *case(ROPES + QK, "k-length", ValueError, {"k": zeros(2, 2, 4, WIDTH)}),
    *case(ROPES + QK, "k-width", ValueError, {"k": zeros(2, 2, 3, 2 * WIDTH)}),
    *case(ROPES + QK, "positions-float", TypeError, {"positions": cast(FP32)}),
    *case(ROPES + QK, "positions-int16", TypeError, {"positions": cast(torch.int16)}),
    *case(ROPES + QK, "positions-length", ValueError, {"positions": zeros(4)}),
    *case(ROPES + QK, "positions-transposed", ValueError, {"positions": zeros(3, 2)}),
    *case(ROPES + QK, "positions-broadcast", ValueError, {"positions": zeros(2, 1)}),
    *case(ROPES + QK, "positions-packed", ValueError, {"positions": zeros(4)}, shape=(5, 4, WIDTH)),
    *case(COMPUTED_ROPES, "odd-width", ValueError, {"q": zeros(2, 4, 3, 7), "k": zeros(2, 2, 3, 7)}),
    *case(COMPUTED_ROPES, "rotary-odd", ValueError, {"rotary_dim": 7}),
    *case(COMPUTED_ROPES, "rotary-negative", ValueError, {"rotary_dim": -2}),
    *case(COMPUTED_ROPES, "rotary-wide", ValueError, {"rotary_dim": WIDTH + 2}),
    *case(COMPUTED_ROPES, "base-zero", ValueError, {"base": 0.0}),
    *case(COMPUTED_ROPES, "base-nan", ValueError, {"base": math.nan}),
    *case(COMPUTED_ROPES, "inv-freq-int", TypeError, {"inv_freq": cast(int)}, inv_freq=FP32),
    *case(COMPUTED_ROPES, "inv-freq-rank", ValueError, {"inv_freq": zeros(1, 64)}, inv_freq=FP32),
    *case(COMPUTED_ROPES, "inv-freq-wide", ValueError, {"inv_freq": zeros(65)}, inv_freq=FP32),
    *case(COMPUTED_ROPES, "inv-freq-disagrees", ValueError, {"inv_freq": zeros(8), "rotary_dim": 32}, inv_freq=FP32),
    *case(TABLE_ROPES + QK, "table-int", TypeError, {"cos": cast(int), "sin": cast(int)}),
    *case(TABLE_ROPES + QK, "table-wide", ValueError, {"cos": zeros(50, WIDTH), "sin": zeros(50, WIDTH)}),
    *case(TABLE_ROPES + QK, "table-rank", ValueError, {"cos": zeros(2, 3, 64), "sin": zeros(2, 3, 64)}),
    *case(TABLE_ROPES + QK, "table-length", ValueError, {"cos": zeros(4, 64), "sin": zeros(4, 64)}, positions=None),
    *case(
        TABLE_ROPES + QK, "table-batch", ValueError, {"cos": zeros(3, 3, 64), "sin": zeros(3, 3, 64)}, positions=None
    ),
    *case(TABLE_ROPES + QK, "sin-dtype", TypeError, {"sin": cast(FP16)}),
    *case(TABLE_ROPES + QK, "sin-shape", ValueError, {"sin": zeros(49, 64)}),
    *(c for w in ("q_weight", "k_weight") for c in case(QK, f"{w}-int", TypeError, {w: cast(int)})),
    *(c for w in ("q_weight", "k_weight") for c in case(QK, f"{w}-by-head", ValueError, {w: zeros(2, WIDTH)})),
    *case(ROW_BACKWARDS, "grad-dtype", TypeError, {"grad_y": cast(FP16)}),
    *case(ROW_BACKWARDS, "grad-broadcast", ValueError, {"grad_y": zeros(WIDTH)}),
    *case(["_rms_norm_backward"], "grad-h-dtype", TypeError, {"grad_h": cast(FP32)}),
    *case(["_rms_norm_backward"], "grad-h-shape", ValueError, {"grad_h": zeros(6, WIDTH)}),
    *case(["_qk_norm_rope_backward"], "grad-q-dtype", TypeError, {"grad_q": cast(FP32)}),
    *case(["_qk_norm_rope_backward"], "grad-k-heads", ValueError, {"grad_k": zeros(2, 4, 3, WIDTH)}),
    *case(["rms_norm_add"], "residual-dtype", TypeError, {"residual": cast(FP32)}),
    *case(["rms_norm_add"], "residual-shape", ValueError, {"residual": lambda residual: residual[:1]}),
    *case(["fused_add_rms_norm_inplace"], "expanded", ValueError, {"residual": expand}),
    *case([name for name in ROPES if name in MUTATED], "q-expanded", ValueError, {"q": expand}),
    *case([name for name in ROPES if name in MUTATED], "k-expanded", ValueError, {"k": expand}),
    *case(NVFP4_QUANTIZERS[:3], "width", ValueError, {"x": zeros(3, 24)}, shape=(3, 24)),
    *case(["swiglu_nvfp4"], "width", ValueError, {"gate": zeros(3, 24)}, shape=(3, 24)),
    *case(NVFP4_QUANTIZERS + DECODER, "scale-bf16", TypeError, {"global_scale": cast(torch.bfloat16)}),
    *case(NVFP4_QUANTIZERS + DECODER, "scale-fp64", TypeError, {"global_scale": cast(torch.float64)}),
    *case(NVFP4_QUANTIZERS + DECODER, "scale-two", ValueError, {"global_scale": zeros(2)}),
    *case(NVFP4_QUANTIZERS + DECODER, "scale-empty", ValueError, {"global_scale": zeros(0)}),
    *case(NVFP4_QUANTIZERS + DECODER, "layout-column", ValueError, {"scale_layout": "column"}),
    *case(NVFP4_QUANTIZERS, "rule-capital", ValueError, {"scale_rule": "MSE"}),
    *case(NVFP4_QUANTIZERS, "rule-floor", ValueError, {"scale_rule": "floor"}),
    *case(DECODER, "data-dtype", TypeError, {"data": cast(torch.int8)}),
    *case(DECODER, "data-width", ValueError, {"data": zeros(2, 3, 68)}),
    *case(DECODER, "data-scalar", ValueError, {"data": zeros()}),
    *case(DECODER, "scales-dtype", TypeError, {"scales": cast(FP32)}),
    *case(DECODER, "scales-width", ValueError, {"scales": zeros(2, 3, 7)}),
    *case(DECODER, "scales-swizzled-as-row", ValueError, {"scales": zeros(128, 8)}),
    *case(DECODER, "scales-row-as-swizzled", ValueError, {"scales": zeros(2, 3, 8)}, scale_layout="swizzled"),
    *case(DECODER, "dtype-int", TypeError, {"dtype": torch.int32}),
    *case(ONE_TENSOR, "int", TypeError, {"x": cast(int)}),
    *case(ONE_TENSOR, "fp8", TypeError, {"x": cast(E4M3)}),
    *case(ONE_TENSOR[:-1], "scalar", ValueError, {"x": zeros()}),
    *case([n for n in MX_QUANTIZERS if n not in SWIGLUS], "width", ValueError, {"x": zeros(3, 48)}, shape=(3, 48)),
    *case([n for n in MX_QUANTIZERS if n in SWIGLUS], "width", ValueError, {"gate": zeros(3, 48)}, shape=(3, 48)),
    *case(MX_QUANTIZERS + MX_DECODERS, "layout-column", ValueError, {"scale_layout": "column"}),
    *case(MX_QUANTIZERS, "rule-max", ValueError, {"scale_rule": "max"}),
    *case(MX_DECODERS, "data-width", ValueError, {"data": zeros(2, 3, 72)}),
    *case(MX_DECODERS, "scales-swizzled-as-row", ValueError, {"scales": zeros(128, 4)}),
    *case(MX_DECODERS, "scales-row-as-swizzled", ValueError, {"scales": zeros(2, 3, 4)}, scale_layout="swizzled"),
    *case(MX_DECODERS + FP8_DECODER, "data-scalar", ValueError, {"data": zeros()}),
    *case(MX_DECODERS + FP8_DECODER, "scales-width", ValueError, {"scales": zeros(2, 3, 5)}),
    *case(OTHER_DECODERS, "data-dtype", TypeError, {"data": cast(FP16)}),
    *case(OTHER_DECODERS, "scales-dtype", TypeError, {"scales": cast(FP16)}),
    *case(OTHER_DECODERS + LINEAR, "dtype-int", TypeError, {"dtype": torch.int32}),
    *case(FP8_PLAIN + FP8_DECODER, "block", ValueError, {"block": "128x1"}),
    *case(FP8_PLAIN + FP8_PRODUCED + FP8_DECODER, "layout-swizzled", ValueError, {"scale_layout": "swizzled"}),
    *case(FP8_PLAIN + FP8_PRODUCED + FP8_DECODER, "format", ValueError, {"scale_format": "e8m0"}),
    *case(FP8_PLAIN + FP8_PRODUCED, "dtype-fp16", TypeError, {"dtype": FP16}),
    *case(FP8_PLAIN + FP8_PRODUCED, "dtype-fnuz", TypeError, {"dtype": torch.float8_e4m3fnuz}),
    *(c for eps in (-1e-4, math.nan, 1e39) for c in case(FP8_PLAIN, f"eps-{eps}", ValueError, {"eps": eps})),
    *(c for eps in (-1e-4, math.inf) for c in case(FP8_PRODUCED, f"amax-{eps}", ValueError, {"amax_eps": eps})),
    *case(TRANSPOSING, "vector", ValueError, {"x": zeros(WIDTH)}),
    *case(FUSED_DUALS[:2], "vector", ValueError, {"x": zeros(WIDTH)}, shape=(WIDTH,)),
    *case(FUSED_DUALS[2:], "vector", ValueError, {"gate": zeros(WIDTH)}, shape=(WIDTH,)),
    *case(["quantize_fp8"], "tiled-vector", ValueError, {"x": zeros(WIDTH)}, block="128x128"),
    *case(FP8_DECODER, "tiled-vector", ValueError, {"data": zeros(WIDTH), "scales": zeros(1)}, block="128x128"),
    *case(FP8_DECODER, "scales-row-as-tiles", ValueError, {"scales": zeros(2, 3, 1)}, block="128x128"),
    *case(FP8_DECODER, "scales-row-as-column", ValueError, {"scales": zeros(2, 3, 1)}, scale_layout="column"),
    *case(FP8_DECODER, "scales-not-packed", TypeError, {"scales": cast(FP32)}, scale_format="ue8m0"),
    *(c for size in (-32, 0, 8, 48) for c in case(BLOCK_SCALED, f"size-{size}", ValueError, {"block_size": size})),
    *case(BLOCK_SCALED, "encoding", ValueError, {"encoding": "fp4"}),
    *case(BLOCK_DECODER, "data-short", ValueError, {"data": zeros(383)}),
    *case(BLOCK_DECODER, "data-packed-as-int", ValueError, {"data": zeros(384)}, encoding="int"),
    *case(BLOCK_DECODER, "scales-short", ValueError, {"scales": zeros(23)}),
    *case(BLOCK_DECODER, "shape-negative", ValueError, {"shape": [-6, -WIDTH]}),
    *case(LINEAR, "x-dtype", TypeError, {"x": cast(FP16)}),
    *case(LINEAR, "x-scalar", ValueError, {"x": zeros()}),
    *case(LINEAR, "weight-dtype", TypeError, {"weight": cast(FP16)}),
    *case(LINEAR, "e5m2-weight", TypeError, {"weight": cast(E5M2)}),
    *case(LINEAR, "e5m2-x", TypeError, {"x": cast(E5M2)}),
    *case(LINEAR, "weight-width", ValueError, {"weight": zeros(48, 112)}),
    *case(LINEAR, "weight-rank", ValueError, {"weight": zeros(1, 48, WIDTH)}),
    *case(LINEAR, "x-scales-packed", TypeError, {"x_scales": cast(torch.int32)}),
    *case(LINEAR, "x-scales-shape", ValueError, {"x_scales": zeros(3, 2, 1)}),
    *case(LINEAR, "weight-scales-dtype", TypeError, {"weight_scales": cast(FP16)}),
    *case(LINEAR, "weight-scales-per-row", ValueError, {"weight_scales": zeros(48, 1)}),
    *case(LINEAR, "dtype-fp64", TypeError, {"dtype": torch.float64}),
    *case(PRODUCT, "x-dtype", TypeError, {"x": cast(torch.uint8)}),
    *case(PRODUCT, "x-scalar", ValueError, {"x": zeros()}),
    *case(PRODUCT, "x-width", ValueError, {"x": zeros(3, 120)}),
    *case(PRODUCT, "data-dtype", TypeError, {"data": cast(FP16)}),
    *case(PRODUCT, "data-width", ValueError, {"data": zeros(48, WIDTH)}),
    *case(PRODUCT, "data-rank", ValueError, {"data": zeros(1, 48, WIDTH // 2)}),
    *case(PRODUCT, "scales-dtype", TypeError, {"scales": cast(FP16)}),
    *case(PRODUCT, "scales-swizzled", ValueError, {"scales": zeros(128, 8)}),
    *case(PRODUCT[:1], "global-scale-dtype", TypeError, {"global_scale": cast(FP16)}),
    *case(PRODUCT[:1], "global-scale-per-row", ValueError, {"global_scale": zeros(48)}),
    *case(FP8_WEIGHT, "x-fp8", TypeError, {"x": cast(E4M3)}),
    *case(FP8_WEIGHT, "x-scalar", ValueError, {"x": zeros()}),
    *case(FP8_WEIGHT, "e5m2-weight", TypeError, {"weight": cast(E5M2)}),
    *case(FP8_WEIGHT, "weight-width", ValueError, {"weight": zeros(48, 112)}),
    *case(FP8_WEIGHT, "weight-rank", ValueError, {"weight": zeros(1, 48, WIDTH)}),
    *case(FP8_WEIGHT, "scales-dtype", TypeError, {"scales": cast(FP16)}),
    *case(FP8_WEIGHT, "scales-flat", ValueError, {"scales": zeros(48)}),
    *case(FP8_WEIGHT, "scales-1x128", ValueError, {"scales": zeros(48, 2)}, shape=(3, 256)),
    *case(PRODUCT + FP8_WEIGHT, "bias-dtype", TypeError, {"bias": cast(torch.int32)}, bias=FP32),
    *case(PRODUCT + FP8_WEIGHT, "bias-shape", ValueError, {"bias": zeros(1, 48)}, bias=FP32),
    *case(FUSED_PRODUCT, "x-dtype", TypeError, {"x": cast(int)}),
    *case(FUSED_PRODUCT, "x-scalar", ValueError, {"x": zeros()}),
    *case(FUSED_PRODUCT, "no-weights", ValueError, {"weights": []}),
    *case(FUSED_PRODUCT, "four-weights", ValueError, {"weights": lambda weights: 2 * weights}, **PLAIN),
    *case(FUSED_PRODUCT, "mixed-formats", TypeError, {"weights": last(cast(FP16))}),
    *case(FUSED_PRODUCT, "weight-dtype", TypeError, {"weights": last(cast(FP16))}, **PLAIN),
    *case(FUSED_PRODUCT, "weight-width", ValueError, {"weights": last(zeros(48, 64))}, **PLAIN),
    *case(FUSED_PRODUCT, "scales-missing", ValueError, {"scales": []}),
    *case(FUSED_PRODUCT, "scales-shape", ValueError, {"scales": last(zeros(128, 8))}),
    *case(FUSED_PRODUCT, "global-scales-missing", ValueError, {"global_scales": []}),
    *case(FUSED_PRODUCT, "mxfp4-scales-mixed", TypeError, {"scales": last(cast(FP16))}, format="mxfp4"),
    *case(FUSED_PRODUCT, "fp8-mixed-formats", TypeError, {"weights": last(cast(FP16))}, format="fp8"),
    *case(FUSED_PRODUCT, "fp8-scales-missing", ValueError, {"scales": []}, format="fp8"),
    *case(FUSED_PRODUCT, "fp8-scales-shape", ValueError, {"scales": last(zeros(2, 1))}, format="fp8"),
    *case(FUSED_PRODUCT, "global-scales-short", ValueError, {"global_scales": lambda scales: scales[:1]}),
    *case(FUSED_PRODUCT, "global-scale-dtype", TypeError, {"global_scales": last(cast(FP16))}),
    *case(FUSED_PRODUCT, "biases-short", ValueError, {"biases": lambda biases: biases[:1]}),
    *case(FUSED_PRODUCT, "bias-shape", ValueError, {"biases": last(zeros(47))}),
    *case(FUSED_PRODUCT, "norm-shape", ValueError, {"norm_weight": zeros(48)}),
    *case(FUSED_PRODUCT, "residual-dtype", TypeError, {"residual": cast(FP32)}),
    *case(FUSED_PRODUCT, "residual-broadcast", ValueError, {"residual": zeros(48)}),
    *case(FUSED_PRODUCT, "activation", ValueError, {"activation": "relu"}),
    *case(FUSED_PRODUCT, "gate-alone", ValueError, {"weights": lambda weights: weights}, outputs=(48,)),
    *case(FUSED_PRODUCT, "up-shorter", ValueError, {"weights": lambda weights: weights}, outputs=(48, 32)),
    *case(FUSED_PRODUCT + ATTENTION, "eps-nan", ValueError, {"eps": math.nan}),
    *case(ATTENTION, "q-int", TypeError, {"q": cast(int)}),
    *case(ATTENTION, "q-packed", ValueError, {"q": zeros(6, 4, WIDTH)}),
    *case(ATTENTION, "q-17-tokens", ValueError, {"q": zeros(2, 4, 17, WIDTH)}),
    *case(ATTENTION, "k-heads", ValueError, {"k": zeros(2, 3, 3, WIDTH)}),
    *(c for t in ("k", "v", "key_cache", "value_cache", "sin") for c in case(ATTENTION, t, TypeError, {t: cast(FP16)})),
    *case(ATTENTION, "cache-short", ValueError, {"key_cache": zeros(2, 2, 2, WIDTH)}),
    *case(ATTENTION, "caches-differ", ValueError, {"value_cache": zeros(2, 2, 8, WIDTH)}),
    *case(ATTENTION, "cache-expanded", ValueError, {"value_cache": expand}),
    *case(ATTENTION, "lengths-float", TypeError, {"lengths": cast(FP32)}),
    *(c for t in ("lengths", "starts", "sinks", "k_weight") for c in case(ATTENTION, t, ValueError, {t: zeros(3)})),
    *case(ATTENTION, "table-wide", ValueError, {"cos": zeros(2, 3, WIDTH), "sin": zeros(2, 3, WIDTH)}),
    *(c for t in ("sin", "q_weight", "interleaved") for c in case(ATTENTION, f"no-{t}", ValueError, {t: None})),
    *(c for t in ("scale", "window", "softcap") for c in case(ATTENTION, f"{t}-zero", ValueError, {t: 0})),
    *(c for t in ("qkv", "z", "conv_state", "state", "a_log") for c in case(DELTA, t, TypeError, {t: cast(int)})),
    *(c for t in DELTA_TENSORS for c in case(DELTA, f"{t}-shape", ValueError, {t: lambda each: each[None]})),
    *case(DELTA, "channels", ValueError, {"qkv": zeros(2, 448)}),
    *case(DELTA, "state-fp16", TypeError, {"state": cast(FP16)}),
    *(c for t in ("conv_state", "state") for c in case(DELTA, f"{t}-expanded", ValueError, {t: expand})),
    *case(DELTA, "eps-nan", ValueError, {"eps": math.nan}),
    *case(SAMPLER, "int", TypeError, {"logits": cast(int)}),
    *case(SAMPLER, "scalar", ValueError, {"logits": zeros()}),
    *case(SAMPLER, "no-tokens", ValueError, {"logits": zeros(3, 0)}, greedy=True),
    *case(SAMPLER, "noise-dtype", TypeError, {"noise": cast(FP16)}),
    *case(SAMPLER, "noise-broadcast", ValueError, {"noise": zeros(WIDTH)}),
    *case(SAMPLER, "temperature-zero", ValueError, {"temperature": 0.0}),
    *case(SAMPLER, "top-k-negative", ValueError, {"top_k": -1}),
    *case(SAMPLER, "top-p-above-one", ValueError, {"top_p": 1.5}),
    *case(SAMPLER, "min-p-nan", ValueError, {"min_p": math.nan}),
    *case(["route_tokens"], "int", TypeError, {"logits": cast(int)}),
    *case(["route_tokens"], "no-picks", ValueError, {"top_k": 0}),
    *case(["route_tokens"], "too-many-picks", ValueError, {"top_k": 5, "groups": 32}),
    *case(["route_tokens"], "bias-shape", ValueError, {"bias": lambda bias: bias[1:]}, bias=FP32),
    *case(["route_tokens"], "score", ValueError, {"score": "tanh"}),
    *case(["route_tokens"], "groups", ValueError, {"groups": 3}),
    *case(["route_tokens"], "top-groups", ValueError, {"top_groups": 2}),
    *case(["route_tokens"], "scale", ValueError, {"scale": math.inf}),
    *case(["route_tokens"], "dtype", TypeError, {"dtype": torch.int32}),
    *case(["experts_mlp"], "int", TypeError, {"x": cast(int)}),
    *case(["experts_mlp"], "ragged", ValueError, {"x": zeros(2, 3, 24)}),
    *case(["experts_mlp"], "float-indices", TypeError, {"indices": cast(FP32)}),
    *case(["experts_mlp"], "other-tokens", ValueError, {"indices": lambda indices: indices[:1]}),
    *case(["experts_mlp"], "other-picks", ValueError, {"routing_weights": zeros(2, 3, 3)}),
    *case(["experts_mlp"], "two-weights", ValueError, {"weights": lambda weights: weights[:2]}),
    *case(["experts_mlp"], "transposed", ValueError, {"weights": last(lambda down: down.mT)}, format="plain"),
    *case(["experts_mlp"], "weight-dtype", TypeError, {"weights": last(cast(FP16))}, format="plain"),
    *case(["experts_mlp"], "no-scales", ValueError, {"scales": []}),
    *case(["experts_mlp"], "fewer-scales", ValueError, {"scales": last(lambda scales: scales[1:])}),
    *case(["experts_mlp"], "one-global-scale", ValueError, {"global_scales": last(lambda scales: scales[0])}),
    *case(["experts_mlp"], "bias-shape", ValueError, {"biases": last(lambda bias: bias[0])}),
    *case(["experts_mlp"], "activation", ValueError, {"activation": "relu"}),
    *case(["experts_mlp"], "fp8-activations", ValueError, {"fp8_activations": True}, format="plain"),
    *case(["experts_mlp"], "limit", ValueError, {"limit": 0.0}),
    *case(["sweep_fp4"], "int", TypeError, {"weight": cast(int)}),
    *case(["sweep_fp4"], "ragged", ValueError, {"weight": zeros(3, 24)}),
    *case(["sweep_fp4"], "factor-dtype", TypeError, {"factor": cast(FP16)}),
    *case(["sweep_fp4"], "factor-shape", ValueError, {"factor": zeros(WIDTH, 16)}),
    *case(["sweep_fp4"], "format", ValueError, {"format": "fp8"}),
]


def by_name(name, args, kwargs):
    return {**{spec.name: arg for spec, arg in zip(op(name)._schema.arguments, args, strict=False)}, **kwargs}


def refusal(name, error, culprit, arguments):
    with pytest.raises(error, match=rf"^blockops\.{name}: .*\b{culprit}\b") as caught:
        op(name)(**arguments)
    return str(caught.value)


def fake_refusal(name, error, culprit, arguments):
    with FakeTensorMode() as mode:
        fakes = dict(zip(arguments, map_tensors(mode.from_tensor, arguments.values()), strict=True))
        return refusal(name, error, culprit, fakes)


@pytest.mark.parametrize("name, error, changes, options", CASES)
def test_bad_argument(name, error, changes, options, device):
    arguments = by_name(name, *make_inputs(name, device, **options))
    for key, change in changes.items():
        arguments[key] = change(arguments[key]) if callable(change) else change
    tensors = tensors_in(arguments.values())
    before, culprit = snapshot(tensors), next(iter(changes))
    message = refusal(name, error, culprit, arguments)
    assert_same_bits(tensors, before)
    assert fake_refusal(name, error, culprit, arguments) == message


@pytest.mark.parametrize(
    "name",
    [
        n
        for n in OPS + BACKWARD_OPS
        if n not in ["nvfp4_global_scale", "_softmax_statistics", *ONE_TENSOR, *NORMALIZERS, *POOLS]
    ],
)
def test_each_tensor_on_another_device(name, device):
    options = {"inv_freq": FP32} if name in COMPUTED_ROPES else {"bias": FP32} if name == "route_tokens" else {}
    arguments = by_name(name, *make_inputs(name, device, **options))
    other = "meta" if device == "cpu" else "cpu"
    for key in [key for key, value in arguments.items() if tensors_in([value])][1:]:
        move = last(cast(other)) if isinstance(arguments[key], list) else cast(other)
        moved = {**arguments, key: move(arguments[key])}
        message = refusal(name, ValueError, key, moved)
        assert device in message and other in message
        assert fake_refusal(name, ValueError, key, moved) == message


@pytest.mark.parametrize(
    "name, change, words",
    [
        ("rms_norm", {"weight": torch.ones(127)}, ["127", "128"]),
        ("swiglu", {"up": torch.ones(2, 3, WIDTH)}, ["float32", "bfloat16"]),
        ("lp_normalize", {"p": 7}, ["7", "1 or 2"]),
        ("l2_normalize_faithful", {"dim": 5}, ["5", "-3", "2"]),
        ("global_max_pool", {"x": torch.ones(5, 7)}, ["[5, 7]", "N, C"]),
        ("quantize_nvfp4", {"x": torch.ones(3, 24)}, ["24", "16"]),
        ("quantize_nvfp4", {"scale_layout": "tiled"}, ["tiled", "row", "swizzled"]),
        ("quantize_mxfp8", {"x": torch.ones(3, 48)}, ["48", "32"]),
        ("quantize_mxfp4", {"scale_rule": "up"}, ["up", "floor", "even", "rceil"]),
        ("quantize_fp8", {"block": "64x64"}, ["64x64", "1x128", "128x128"]),
        ("quantize_fp8", {"scale_layout": "tiled"}, ["tiled", "row", "column"]),
        ("dequantize_fp8", {"scales": torch.ones(2, 3, 7)}, ["[2, 3, 7]", "[2, 3, 1]"]),
        ("quantize_block_scaled", {"block_size": 48}, ["48", "power of two", "16"]),
    ],
)
def test_message_says_what_came_and_what_is_needed(name, change, words):
    arguments = by_name(name, *make_inputs(name, "cpu")) | change
    message = refusal(name, (TypeError, ValueError), next(iter(change)), arguments)
    assert [word for word in words if word not in message] == []


@pytest.mark.parametrize("name", TABLE_ROPES + QK)
def test_table_ops_do_not_guess_the_pairing(name):
    args, _ = make_inputs(name, "cpu")
    with pytest.raises(RuntimeError, match="interleaved"):
        op(name)(*args)


@pytest.mark.parametrize("name, place", [("quantize_nvfp4", 1), ("apply_rope", 2), ("fused_add_rms_norm", 1)])
def test_none_for_a_required_tensor(name, place, device):
    args, kwargs = make_inputs(name, device)
    with pytest.raises(TypeError, match=f"blockops.{name}: .* is None, but must be a tensor"):
        getattr(torch.ops.blockops, name)(*args[:place], None, *args[place + 1 :], **kwargs)


def test_inplace_rope_refuses_k_within_q(device):
    q, _, positions = make_inputs("apply_rope_inplace", device)[0]
    with pytest.raises(ValueError, match="k is in the memory of q"):
        torch.ops.blockops.apply_rope_inplace(q, q[:, :2], positions)


def test_an_inference_tensor_is_refused_before_anything_changes(device):
    q, k, positions = make_inputs("apply_rope_inplace", device)[0]
    with torch.inference_mode():
        k = k.clone()
    before = q.clone()
    with pytest.raises(ValueError, match="k is an inference tensor"):
        torch.ops.blockops.apply_rope_inplace(q, k, positions)
    assert torch.equal(q, before)
