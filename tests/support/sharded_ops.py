"""Checks of single ops on DTensors, which sharded_checks.py runs in each process."""

import functools
from unittest import mock

import pytest
import torch
from op_inputs import MUTATED, POOLS, make_inputs
from sharded_tensors import Collectives, assert_equal, own_part, sharded_by, spread
from tensors import FP32, map_tensors
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from verify import as_tuple, assert_same_bits

import torch_blockops as ops
import torch_blockops.nn
from torch_blockops.ops.registry import Call

SWIZZLED, COLUMN, SQUARE = dict(scale_layout="swizzled"), dict(scale_layout="column"), dict(block="128x128")
PACKED = dict(scale_format="ue8m0")
# An op, its first argument's shape, the dimensions of it that can stay sharded, and options. Odd sizes shard unevenly.
CASES = [
    ("rms_norm", (3, 5, 128), (0, 1), {}),
    ("rms_norm", (3, 128), (0,), dict(weight=None)),
    ("fused_add_rms_norm", (3, 5, 128), (0, 1), dict(weight_offset=1.0)),
    ("rms_norm_add", (3, 5, 128), (0, 1), {}),
    ("fused_add_rms_norm_inplace", (3, 5, 128), (0, 1), {}),
    ("swiglu", (3, 256), (0, 1), {}),
    ("geglu", (3, 256), (0, 1), {}),
    ("lp_normalize", (3, 5, 128), (0, 2), dict(p=1, dim=1)),
    ("lp_normalize", (3, 5, 128), (0, 1), dict(p=1, dim=-1)),
    ("l2_normalize_faithful", (3, 128), (0,), {}),
    *[(name, (3, 5, 4), (0, 1), {}) for name in POOLS],
    ("apply_rope", (3, 4, 5, 128), (0, 1, 2), dict(inv_freq=FP32)),
    ("apply_rope", (5, 4, 128), (0, 1), dict(k_heads=1)),
    ("apply_rope_inplace", (3, 4, 5, 128), (0, 1, 2), {}),
    ("apply_rope_table", (3, 4, 5, 128), (0, 1, 2), dict(positions=None)),
    ("apply_rope_table_inplace", (5, 4, 128), (0, 1), {}),
    ("qk_norm_rope", (3, 4, 5, 128), (0, 1, 2), {}),
    ("qk_norm_rope", (5, 4, 128), (0, 1), dict(k_heads=1, positions=None)),
    ("nvfp4_global_scale", (4, 128), (), {}),
    ("sample_tokens", (3, 5, 128), (0, 1), dict(top_k=5)),
    ("route_tokens", (3, 5, 128), (0, 1), {}),
    ("experts_mlp", (3, 5, 128), (0, 1), {}),
    ("sweep_fp4", (3, 5, 128), (0, 1), {}),
    ("quantize_block_scaled", (4, 128), (), {}),
    ("quantize_mxfp8", (3, 96), (0,), {}),
    ("rms_norm_mxfp4", (3, 5, 128), (0, 1), {}),
    ("swiglu_fp8", (3, 256), (0, 1), {}),
    ("fused_add_rms_norm_nvfp4", (3, 5, 128), (0, 1), {}),
    ("fused_add_rms_norm_fp8", (4, 6, 128), (0,), COLUMN),
    ("quantize_fp8_transposed", (6, 256), (1,), COLUMN),
    ("quantize_fp8_dual", (256, 130), (0,), {}),
    ("quantize_fp8_dual", (3, 130, 256), (0, 2), SQUARE),
    ("swiglu_fp8_dual", (256, 256), (0, 1), {}),
    ("rms_norm_fp8_dual", (3, 130, 128), (0,), {}),
    ("fused_add_rms_norm_fp8_dual", (256, 130), (0,), {}),
    *[
        (f"{direction}_{format}", *case)
        for direction in ("quantize", "dequantize")
        for format, *case in [
            ("nvfp4", (3, 5, 96), (0, 1, 2), {}),
            ("mxfp4", (2, 128, 64), (0, 1, 2), {}),
            ("mxfp4", (2, 128, 64), (0,), SWIZZLED),
            ("mxfp4", (128, 64), (), SWIZZLED),
            ("fp8", (5, 256), (0, 1), COLUMN),
            ("fp8", (1, 6, 256), (1, 2), COLUMN),
            ("fp8", (3, 2, 384), (), COLUMN),
            ("fp8", (6, 256), (0,), PACKED),
            ("fp8", (3, 256, 130), (0, 1), SQUARE | COLUMN),
            ("fp8", (130, 1024), (1,), SQUARE | COLUMN | PACKED),
        ]
    ],
]
# Their order of summing may follow the shape.
INEXACT = (*POOLS, "lp_normalize")
WITH_INDICES = "sample_tokens", "route_tokens", "experts_mlp"
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def results(name, args, kwargs):
    return *as_tuple(getattr(ops, name)(*args, **kwargs)), *(args[i] for i in MUTATED.get(name, ()))


def an_op_along_every_dimension(name, shape, free, options, mesh):
    has_gradients = "quantize" not in name and "fp" not in name and name not in [*MUTATED, *WITH_INDICES]
    args, kwargs = make_inputs(name, mesh.device_type, shape, **options, **{"dtype": FP32} if has_gradients else {})
    learned = [i for i, t in enumerate(args[: 4 if "norm" in name else 2]) if has_gradients and t is not None]
    for i in learned:
        args[i].requires_grad_()
    expected = results(name, args if learned else map_tensors(torch.clone, args), kwargs)
    grads = [torch.randn_like(t) for t in expected if learned]
    expected_grads = torch.autograd.grad(expected, [args[i] for i in learned], grads) if learned else ()

    # Gloo gathers CPU tensors only.
    for dim in free if mesh.device_type == "cuda" else [dim for dim, size in enumerate(shape) if size > 1]:

        def placed(dim=dim):
            """The rest is replicated, and DTensor cuts it without communication."""
            tensors = list(map_tensors(lambda each: spread(each, mesh, Replicate()), args))
            for i in {0, *MUTATED.get(name, ()), *([1] if "rope" in name and args[1].shape[dim] > 1 else [])}:
                tensors[i] = spread(args[i], mesh, Shard(dim))
            return tensors

        inputs = placed()
        if name in MUTATED and dim not in free:
            with pytest.raises(RuntimeError, match=f"{name} cannot work in place"):
                results(name, inputs, kwargs)
            continue
        with Collectives() as collectives:
            outputs = results(name, inputs, kwargs)
            cotangents = [spread(grad, mesh, *t.placements) for grad, t in zip(grads, outputs, strict=False)]
            actual_grads = torch.autograd.grad(outputs, [inputs[i] for i in learned], cotangents) if learned else ()
        assert bool(collectives.names) == (dim not in free), f"along {dim}: {collectives.names}"
        assert_equal(actual_grads, expected_grads)
        if dim in free:
            assert outputs[0].placements[0].is_shard()
            for weight_grad in [grad for grad in actual_grads if grad.ndim == 1][:1]:
                assert weight_grad.placements == (Partial(),)
            # No mode watches these, so on a GPU the second repeats a recorded launch.
            for _ in range(2):
                assert_equal(results(name, placed(), kwargs), expected, exact=name not in INEXACT)
        assert_equal(outputs, expected, exact=name not in INEXACT)


for _name, _shape, _free, _options in CASES:
    _id = "-".join([_name, "x".join(map(str, _shape)), *(f"{key}={value}" for key, value in _options.items())])
    CHECKS[_id] = functools.partial(an_op_along_every_dimension, _name, _shape, _free, _options)


@check
def every_form_of_positions(mesh):
    (q, k, positions), _ = make_inputs("apply_rope", mesh.device_type, (4, 4, 6, 128), FP32)
    for form in (positions[0], positions[:1], positions.flatten()):
        for dim in (0, 1) if form.numel() == 24 and mesh.device_type == "cuda" else (0, 1, 2):
            heads = [spread(t, mesh, Shard(dim)) for t in (q, k)]
            assert_equal(ops.apply_rope(*heads, spread(form, mesh, Replicate())), ops.apply_rope(q, k, form), True)


@check
def an_inplace_op_bumps_the_version(mesh):
    x, residual = (spread(t, mesh, Shard(0)) for t in make_inputs("swiglu", mesh.device_type)[0])
    versions = x._version, residual._version
    ops.fused_add_rms_norm_inplace(x, residual)
    assert x._version == versions[0] and residual._version > versions[1]


@check
def inference_mode(mesh):
    gate, up = make_inputs("swiglu", mesh.device_type)[0]
    with torch.inference_mode():
        for _ in range(2):
            assert_equal(ops.swiglu(*(spread(t, mesh, Shard(1)) for t in (gate, up))), ops.swiglu(gate, up), True)


CUDA_CHECKS = dict(CHECKS)


def a_repeated_call_is_not_planned_again(mesh):
    x, weight = make_inputs("rms_norm", "cuda")[0]
    inputs, expected = (spread(x, mesh, Shard(0)), spread(weight, mesh, Replicate())), ops.rms_norm(x, weight)
    ops.rms_norm(*inputs)
    with mock.patch.object(Call, "run_on_cuda", None):
        assert_equal(ops.rms_norm(*inputs), expected, True)


CUDA_CHECKS["a_repeated_call_is_not_planned_again"] = a_repeated_call_is_not_planned_again


@check
def nvfp4_linear_by_tokens_by_outputs_and_by_inputs(mesh):
    args, _ = make_inputs("nvfp4_linear", "cpu", (6, 64), torch.float64, bias=FP32)
    for count, cuts, placement in [
        (5, {0: 0}, Shard(0)),
        (5, {1: 0, 2: 0, 4: 0}, Shard(1)),
        (4, {0: 1, 1: 1, 2: 1}, Partial()),
    ]:
        inputs = [spread(t, mesh, Shard(cuts[i]) if i in cuts else Replicate()) for i, t in enumerate(args[:count])]
        with Collectives() as collectives:
            product = ops.nvfp4_linear(*inputs)
        assert not collectives.names
        assert product.placements == (placement,)
        torch.testing.assert_close(product.full_tensor(), ops.nvfp4_linear(*args[:count]))


@check
def fp8_weight_linear_by_tokens_by_outputs_and_by_inputs(mesh):
    for scaled_by, size, cuts, placement in [
        ("block", 256, {0: 0}, Shard(0)),
        ("block", 256, {1: 0, 2: 0}, Shard(1)),
        ("block", 256, {0: 1, 1: 1, 2: 1}, Partial()),
        # The halves would share a block.
        ("block", 384, {1: 0, 2: 0}, None),
        ("block", 200, {0: 1, 1: 1, 2: 1}, None),
        ("channel", 37, {1: 0, 2: 0}, Shard(1)),
        ("channel", 37, {0: 1, 1: 1}, Partial()),
        ("tensor", 37, {1: 0}, Shard(1)),
        ("tensor", 37, {0: 1, 1: 1}, Partial()),
    ]:
        args, _ = make_inputs("fp8_weight_linear", "cpu", (6, size), torch.float64, outputs=size, scaled_by=scaled_by)
        inputs = sharded_by(cuts, args, mesh)
        with Collectives() as collectives:
            product = ops.fp8_weight_linear(*inputs)
        assert collectives.names if placement is None else not collectives.names and product.placements == (placement,)
        torch.testing.assert_close(product.full_tensor(), ops.fp8_weight_linear(*args))


@check
def fused_linear_by_tokens_by_outputs_and_by_inputs(mesh):
    bare = dict(activation=None, bias=None, norm=False, residual=False)
    for options, cuts, placement, gathers in [
        ({}, {0: 0, 6: 0}, Shard(0), False),
        ({}, {1: 0, 2: 0, 4: 0, 6: 1}, Shard(1), False),
        (dict(plain=True, outputs=(48,), activation=None), {1: 0}, Shard(1), False),
        (bare, {0: 1, 1: 1, 2: 1}, Partial(), False),
        (dict(format="mxfp4", **bare), {0: 1, 1: 1, 2: 1}, Partial(), False),
        (dict(format="fp8", outputs=(256, 256)), {1: 0, 2: 0, 4: 0, 6: 1}, Shard(1), False),
        (dict(format="fp8", scaled_by="channel", **bare), {0: 1, 1: 1}, Partial(), False),
        (dict(plain=True, **bare), {0: 1, 1: 1}, Partial(), False),
        (dict(plain=True, **bare), {1: 0}, None, True),
        (dict(plain=True), {0: 1, 1: 1}, None, True),
    ]:
        args, kwargs = make_inputs("fused_linear", "cpu", (6, 64), torch.float64, **options)
        inputs = sharded_by(cuts, args, mesh)
        with Collectives() as collectives:
            product = ops.fused_linear(*inputs, **kwargs)
        assert bool(collectives.names) == gathers and (gathers or product.placements == (placement,))
        torch.testing.assert_close(product.full_tensor(), ops.fused_linear(*args, **kwargs))


@check
def gated_delta_by_sequences(mesh):
    args, kwargs = make_inputs("decode_gated_delta", "cpu", (3, 2, 4, 4), FP32)
    inputs = sharded_by(dict.fromkeys(range(6), 0), args, mesh)
    with Collectives() as collectives:
        outputs = results("decode_gated_delta", inputs, kwargs)
    assert not collectives.names and outputs[0].placements == (Shard(0),)
    assert_equal(outputs, results("decode_gated_delta", args, kwargs))


@check
def attention_by_sequences_and_by_heads(mesh):
    for shared, dim, result_dim in [(False, 0, 0), (True, 0, 0), (False, 1, 2)]:
        args, kwargs = make_inputs("decode_attention", "cpu", (3, 4, 2, 8), FP32, shared=shared)
        inputs = sharded_by(dict.fromkeys(range(5), dim), args, mesh)
        with Collectives() as collectives:
            outputs = results("decode_attention", inputs, kwargs)
        assert not collectives.names and outputs[0].placements == (Shard(result_dim),)
        assert_equal(outputs, results("decode_attention", args, kwargs))
    with pytest.raises(RuntimeError, match="decode_attention cannot work in place"):
        ops.decode_attention(*sharded_by({3: 2, 4: 2}, args, mesh), **kwargs)


@check
def fp8_linear_by_tokens_and_by_outputs(mesh):
    for outputs, sharded, placement in [(256, (0, 1), Shard(0)), (256, (2, 3), Shard(1)), (384, (2,), Replicate())]:
        args, _ = make_inputs("fp8_linear", "cpu", (5, 256), FP32, outputs=outputs)
        inputs = [spread(t, mesh, Shard(0) if i in sharded else Replicate()) for i, t in enumerate(args)]
        with Collectives() as collectives:
            product = ops.fp8_linear(*inputs, dtype=FP32)
        assert bool(collectives.names) == placement.is_replicate()
        assert product.placements == (placement,)
        assert_equal(product, ops.fp8_linear(*args, dtype=FP32))


@check
def w4a8_linear_by_tokens_and_by_outputs(mesh):
    for format in ("nvfp4", "mxfp4"):
        args, _ = make_inputs("w4a8_linear", "cpu", (6, 64), format=format, scale_bytes=True)
        for cuts, placement in [({0: 0, 1: 0}, Shard(0)), ({2: 0, 3: 0, 5: 0}, Shard(1))]:
            with Collectives() as collectives:
                product = ops.w4a8_linear(*sharded_by(cuts, args, mesh))
            assert not collectives.names and product.placements == (placement,)
            assert_equal(product, ops.w4a8_linear(*args))


@check
def a_scale_for_each_row_keeps_rows_whole(mesh):
    x = torch.randn(4, 512)
    for dim in (0, 1):
        with Collectives() as collectives:
            outputs = ops.quantize_fp8(spread(x, mesh, Shard(dim)), block="row")
        assert bool(collectives.names) == (dim == 1)
        assert_equal(outputs, ops.quantize_fp8(x, block="row"), True)


@check
def a_partial_input_is_summed_first(mesh):
    terms, residual = torch.randn(2, 4, 6, 8), torch.randn(4, 6, 8)
    x = DTensor.from_local(terms[mesh.get_local_rank()], mesh, [Partial()])
    with Collectives() as collectives:
        outputs = ops.fused_add_rms_norm(x, spread(residual, mesh, Shard(1)))
    assert collectives.names == ["reduce_scatter"]
    assert_equal(outputs, ops.fused_add_rms_norm(terms.sum(0), residual))


@check
def flattened_tokens_stay_sharded(mesh):
    x = torch.randn(3, 4, 8)
    rows, expected = (own_part(t, mesh, [Shard(1)]).flatten(0, 1) for t in (x, ops.rms_norm(x)))
    placements = (_StridedShard(0, split_factor=3),)
    y = ops.rms_norm(DTensor.from_local(rows, mesh, placements, shape=(12, 8), stride=(8, 1)))
    assert y.placements == placements
    assert_same_bits(y.to_local(), expected)


@check
def second_derivatives_and_learned_tables(mesh):
    args, kwargs = make_inputs("qk_norm_rope", "cpu", (2, 4, 4, 8), FP32, positions=None)

    def gradients(*args):
        loss = sum((t**3).sum() for t in ops.qk_norm_rope(*args, **kwargs))
        first = torch.autograd.grad(loss, args, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), args[0])

    args = [t.requires_grad_() for t in args[:6]]
    sharded = [spread(t, mesh, Shard(0) if i < 2 else Replicate()) for i, t in enumerate(args)]
    assert_equal(gradients(*sharded), gradients(*args))


@check
def a_learned_table_with_an_uneven_batch(mesh):
    (q, k, cos, sin, positions), kwargs = make_inputs("apply_rope_table", "cpu", (3, 4, 5, 8), FP32)

    def gradient(*args):
        loss = sum((t**3).sum() for t in ops.apply_rope_table(*args, **kwargs))
        return torch.autograd.grad(loss, args[2])

    args = q, k, cos.requires_grad_(), sin, positions
    sharded = [spread(t, mesh, Shard(0) if i < 2 else Replicate()) for i, t in enumerate(args)]
    assert_equal(gradient(*sharded), gradient(*args))


@check
def a_scaled_rotary_embedding(mesh):
    scaling = torch_blockops.nn.YarnScaling(factor=4.0, original_max_position_embeddings=64)
    rope = torch_blockops.nn.RotaryEmbedding(8, interleaved=False, scaling=scaling)
    args, _ = make_inputs("apply_rope", "cpu", (3, 4, 5, 8), FP32)
    sharded = [spread(t, mesh, Shard(1) if i < 2 else Replicate()) for i, t in enumerate(args)]
    for module in (rope, torch.compile(rope, backend="aot_eager", fullgraph=True)):
        assert_equal(module(*sharded), rope(*args), True)
    assert_equal(rope.cos_sin(sharded[2]), rope.cos_sin(args[2]), True)
