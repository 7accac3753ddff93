import oracles
import pytest
import torch
from op_inputs import FORMATS, MUTATED, NORMALIZERS, POOLS, WIDTH, make_inputs
from samples import OPS
from tensors import BF16, FP16, FP32, FP64, KERNEL_DTYPES, channels_last, dense, lay_out, map_tensors, randn
from verify import COS_SIN_ERROR, as_tuple, assert_accurate, assert_same_bits, op, run, snapshot, verify

import torch_blockops

FLOAT_OPS = ["rms_norm", "fused_add_rms_norm", "swiglu", "geglu", "apply_rope", "apply_rope_table", "qk_norm_rope"]
FLOAT_OPS += NORMALIZERS + POOLS


def leaves(args, name=None):
    """A named `qk_norm_rope` keeps its tables constant, since only then does its backward kernel run."""
    count = 4 if name == "qk_norm_rope" else len(args)
    return *map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), args[:count]), *args[count:]


def differentiable(args):
    return [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]


def cotangents(outputs):
    return [randn(t.shape, t.dtype, t.device) for t in outputs]


def assert_gradients_match_fp64(name, args, kwargs, used=slice(None)):
    """Every gradient is a sum of terms that can cancel, so errors are relative to its largest element."""
    args, cpu_args = leaves(args, name), leaves(snapshot(args), name)
    outputs = run(name, args, kwargs)[used]
    exact_outputs = as_tuple(getattr(oracles, name)(*cpu_args, **kwargs))[used]
    grads = cotangents(outputs)
    actual = torch.autograd.grad(outputs, differentiable(args), grads, materialize_grads=True)
    exact_grads = [g.cpu().double() for g in grads]
    exact = torch.autograd.grad(exact_outputs, differentiable(cpu_args), exact_grads, materialize_grads=True)
    for a, e in zip(actual, exact, strict=True):
        largest = e.abs().max().item()
        assert a.dtype == e.dtype
        assert_accurate(a, e, largest, slack=COS_SIN_ERROR * largest if name == "apply_rope" else 0.0)


SMALL_CALLS = pytest.mark.parametrize(
    "name, shape, options",
    [
        ("rms_norm", (2, 3, 5), {}),
        ("rms_norm", (5,), dict(eps=0.5, weight_offset=1.0)),
        ("rms_norm", (3, 5), dict(weight=None, weight_offset=1.0)),
        ("fused_add_rms_norm", (2, 3, 5), dict(eps=0.5, weight_offset=1.0)),
        ("fused_add_rms_norm", (3, 5), dict(weight=None)),
        ("swiglu", (2, 3, 5), {}),
        ("geglu", (2, 3, 5), {}),
        ("apply_rope", (2, 3, 2, 4), dict(base=50.0)),
        ("apply_rope", (2, 1, 2, 6), dict(interleaved=False, rotary_dim=4, scale=1.5)),
        ("apply_rope", (2, 1, 2, 6), dict(inv_freq=FP64, pairs=2, scale=1.5)),
        ("apply_rope", (3, 2, 4), dict(inv_freq=FP64, interleaved=False, k_heads=0)),
        ("apply_rope_table", (2, 1, 2, 4), dict(table=FP64)),
        ("apply_rope_table", (3, 1, 6), dict(table=FP64, interleaved=True, pairs=2, positions=torch.int32)),
        ("apply_rope_table", (2, 1, 2, 6), dict(table=FP64, positions=None, pairs=2)),
        ("apply_rope_table", (3, 1, 4), dict(table=FP64, positions=None)),
        ("qk_norm_rope", (2, 1, 2, 4), dict(table=FP64)),
        ("qk_norm_rope", (3, 2, 5), dict(table=FP64, interleaved=True, k_heads=0, eps=0.5, weight_offset=1.0)),
        ("lp_normalize", (3, 5), {}),
        ("lp_normalize", (2, 3, 4), dict(p=1, dim=1)),
        ("lp_normalize", (3, 8), dict(dim=-2, eps=1.5)),
        ("lp_normalize", (8, 3), dict(p=1, eps=2.5)),
        ("l2_normalize_faithful", (2, 3, 4), dict(dim=-2)),
        ("global_avg_pool", (2, 3, 2, 2), {}),
        ("global_max_pool", (2, 3, 2, 2), dict(layout=channels_last)),
        *(("global_lp_pool", (2, 2, 3), dict(p=p)) for p in (1, 2, 3, 4)),
    ],
)


@SMALL_CALLS
def test_gradcheck(name, shape, options, device):
    args, kwargs = make_inputs(name, device, shape, FP64, **options)
    assert torch.autograd.gradcheck(
        lambda *args: run(name, args, kwargs), leaves(args, name), fast_mode=device == "cuda"
    )


@SMALL_CALLS
def test_second_derivatives(name, shape, options):
    args, kwargs = make_inputs(name, "cpu", shape, FP64, **options)
    assert torch.autograd.gradgradcheck(lambda *args: run(name, args, kwargs), leaves(args), fast_mode=True)


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_gradient_of_a_gradient_penalty(name, device):
    # gradgradcheck would pass a first derivative that is wrong only under create_graph, and fp64 runs no kernel.
    def gradients(function, args):
        inputs = differentiable(args := leaves(args, name))
        loss = sum((t.double() + 1).pow(3).sum() for t in as_tuple(function(*args, **kwargs)))
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(t.square().sum() for t in first), inputs)

    args, kwargs = make_inputs(name, device, dtype=FP32)
    exact = gradients(getattr(oracles, name), snapshot(args))
    for a, e in zip(gradients(op(name), args), exact, strict=True):
        assert_accurate(a, e, slack=COS_SIN_ERROR * e.abs().max().item())


@pytest.mark.parametrize("positions", [None, torch.int64])
def test_gradcheck_of_qk_norm_ropes_tables(positions):
    args, kwargs = make_inputs("qk_norm_rope", "cpu", (2, 1, 2, 5), FP64, table=FP64, positions=positions)
    for learned in (leaves(args), (*args[:5], *leaves(args[5:]))):
        assert torch.autograd.gradcheck(lambda *args: run("qk_norm_rope", args, kwargs), learned, fast_mode=True)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_max_shares_its_gradient_among_ties_as_amax_does(dtype, device):
    x = torch.randint(-2, 1, (2, 8, 3, 4)).to(device, dtype)
    x[0, 0], x[0, 1] = 0, -torch.inf
    grad = randn((2, 8, 1, 1), dtype, device)
    expected = torch.autograd.grad(x.requires_grad_().amax((2, 3), keepdim=True), x, grad)
    assert_accurate(*torch.autograd.grad(torch_blockops.global_max_pool(x), x, grad), *expected)


@pytest.mark.parametrize("name, p", [("lp_normalize", 1), ("lp_normalize", 2), *((POOLS[2], p) for p in (1, 2, 3))])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_zero_norm_has_a_gradient_of_zero(name, p, create_graph, device):
    (x,), _ = make_inputs(name, device)
    x[1, 1] = 0
    (grad,) = torch.autograd.grad(op(name)(x.requires_grad_(), p).sum(), x, create_graph=create_graph)
    assert grad.isfinite().all() and not grad[1, 1].any() and grad[0].any()


@pytest.mark.parametrize("name", POOLS)
def test_gradient_of_empty_maps(name, device):
    (x,) = leaves(make_inputs(name, device, (2, 3, 0, 4))[0])
    assert torch.autograd.grad(op(name)(x).sum(), x)[0].shape == x.shape


@pytest.mark.parametrize(
    "name, kept",
    [
        ("rms_norm", 1),
        ("fused_add_rms_norm", 1),
        ("swiglu", 2),
        ("lp_normalize", 1),
        ("global_avg_pool", 0),
        ("apply_rope", 0),
        ("apply_rope_table", 0),
        ("qk_norm_rope", 2),
    ],
)
def test_only_the_activations_that_backward_needs_are_saved(name, kept):
    args, kwargs = make_inputs(name, "cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t):
        run(name, (*leaves(args[:2]), *args[2:]), kwargs)
    assert [t.dtype for t in saved if t.ndim > 2] == [BF16] * kept


@pytest.mark.parametrize("positions", [[1, 1, 0], [[2, 0, 2]], [0, 1, 1, 2, 1, 0], [[0, 1, 1], [2, 1, 0]]], ids=str)
def test_gradcheck_with_shared_and_repeated_positions(positions, device):
    q, k = randn((2, 2, 3, 4), FP64, device), randn((2, 1, 3, 4), FP64, device)
    cos, sin, inv_freq = randn((4, 2), FP64, device), randn((4, 2), FP64, device), randn(2, FP64, device)
    positions = torch.tensor(positions, device=device)

    def both(q, k, cos, sin, inv_freq):
        q, k = torch_blockops.apply_rope_table(q, k, cos, sin, positions, interleaved=False)
        return torch_blockops.apply_rope(q, k, positions, inv_freq=inv_freq)

    assert torch.autograd.gradcheck(both, leaves((q, k, cos, sin, inv_freq)), fast_mode=device == "cuda")


@pytest.mark.parametrize("shape", [(3, 2), (1, 3, 2)])
def test_gradcheck_with_a_table_shared_by_the_batch(shape, device):
    args = leaves([randn(size, FP64, device) for size in [(2, 2, 3, 4), (2, 1, 3, 4), shape, shape]])
    assert torch.autograd.gradcheck(
        lambda *args: torch_blockops.apply_rope_table(*args, interleaved=True), args, fast_mode=device == "cuda"
    )


@pytest.mark.parametrize("name", FLOAT_OPS)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_low_precision_gradients(name, dtype, device):
    assert_gradients_match_fp64(name, *make_inputs(name, device, dtype=dtype))


@pytest.mark.parametrize(
    "name, options",
    [
        ("rms_norm", dict(shape=(2000, WIDTH))),
        ("fused_add_rms_norm", dict(residual=FP32)),
        ("fused_add_rms_norm", dict(weight=FP32, weight_offset=1.0)),
        ("apply_rope", dict(inv_freq=FP32, scale=1.25)),
        ("qk_norm_rope", dict(shape=(300, 4, WIDTH), weight=FP16, k_weight=BF16, weight_offset=1.0, eps=0.5)),
        ("lp_normalize", dict(shape=(2, 37, 3, 8), p=1, dim=1)),
        ("global_lp_pool", dict(shape=(2, 20, 3, 5), p=3, layout=channels_last)),
        ("apply_rope_table", dict(shape=(300, 4, WIDTH), table=BF16)),
    ],
)
def test_gradients_with_mixed_dtypes_and_long_sums(name, options, device):
    assert_gradients_match_fp64(name, *make_inputs(name, device, **options))


def test_gradient_at_long_positions(device):
    (q, k, positions), kwargs = make_inputs("apply_rope", device, dtype=FP32)
    assert_gradients_match_fp64("apply_rope", (q, k, 2**20 - positions), kwargs)


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_gradient_of_saturated_gates(name, device):
    (gate, up), kwargs = make_inputs(name, device)
    assert_gradients_match_fp64(name, ((gate * 150).clamp(-300, 300), up), kwargs)


@pytest.mark.parametrize("autocast", [False, True])
def test_weight_gradient_has_the_weights_dtype(autocast, device):
    for weight in (BF16, FP32, FP16):
        with torch.autocast(device, BF16, enabled=autocast):
            verify("rms_norm", *make_inputs("rms_norm", device, weight=weight))
            assert_gradients_match_fp64("rms_norm", *make_inputs("rms_norm", device, weight=weight))


@pytest.mark.parametrize("name", ["fused_add_rms_norm", "apply_rope", "apply_rope_table", "qk_norm_rope"])
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2)], ids=["first", "second"])
def test_gradient_on_one_output_alone(name, used, device):
    assert_gradients_match_fp64(name, *make_inputs(name, device), used=used)


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_one_input_alone_requires_grad(name, device):
    plain, kwargs = make_inputs(name, device)
    args = leaves(plain, name)
    outputs = run(name, args, kwargs)
    grads = cotangents(outputs)
    for i in [i for i, arg in enumerate(args) if arg.requires_grad]:
        expected = torch.autograd.grad(outputs, args[i], grads, retain_graph=True)
        results = run(name, (*plain[:i], args[i], *plain[i + 1 :]), kwargs)
        loss = sum((t * g).sum() for t, g in zip(results, grads, strict=True))
        assert_same_bits(torch.autograd.grad(loss, args[i]), expected)


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_gradient_of_a_sum_has_stride_zero(name, device):
    args, kwargs = make_inputs(name, device)
    args = leaves(args, name)
    outputs = run(name, args, kwargs)
    ones = [torch.ones_like(t) for t in outputs]
    expected = torch.autograd.grad(outputs, differentiable(args), ones, retain_graph=True)
    assert_same_bits(torch.autograd.grad(sum(t.sum() for t in outputs), differentiable(args)), expected)


@pytest.mark.parametrize("name", FLOAT_OPS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_backward_changes_neither_its_gradients_nor_its_inputs(name, dtype, device):
    args, kwargs = make_inputs(name, device, dtype=dtype)
    args = leaves(args, name)
    outputs = run(name, args, kwargs)
    grads = cotangents(outputs)
    before = snapshot([*args, *outputs, *grads])
    first = snapshot(torch.autograd.grad(outputs, differentiable(args), grads, retain_graph=True))
    assert_same_bits(torch.autograd.grad(outputs, differentiable(args), grads), first)
    assert_same_bits([*args, *outputs, *grads], before)


def test_table_gradients_are_deterministic(device):
    # Many tokens share each row of the table, and atomic adds would sum them in any order.
    args, kwargs = make_inputs("apply_rope_table", device, (4103, 4, WIDTH), FP32)
    args = leaves(args)
    outputs = run("apply_rope_table", args, kwargs)
    grads = cotangents(outputs)
    first = torch.autograd.grad(outputs, args[2:4], grads, retain_graph=True)
    for _ in range(3):
        assert_same_bits(torch.autograd.grad(outputs, args[2:4], grads, retain_graph=True), first)


def test_two_norms_share_one_gradient(device):
    a, b = leaves([randn((6, WIDTH), BF16, device) for _ in range(2)])
    grad = randn((6, WIDTH), BF16, device)
    expected = [torch.autograd.grad(torch_blockops.rms_norm(t), t, grad.clone())[0] for t in (a, b)]
    (torch_blockops.rms_norm(a) + torch_blockops.rms_norm(b)).backward(grad)
    assert_same_bits((a.grad, b.grad), expected)


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_empty_input_gives_gradients_of_zeros(name, device):
    args, kwargs = make_inputs(name, device, (3, 4, 0, WIDTH) if "rope" in name else (3, 0, 2560))
    inputs = differentiable(args := leaves(args, name))
    grads = torch.autograd.grad(sum(t.sum() for t in run(name, args, kwargs)), inputs)
    assert_same_bits(grads, [torch.zeros_like(t) for t in inputs])


@pytest.mark.parametrize(
    "name",
    [
        n
        for n in OPS
        if n not in [*FLOAT_OPS, *MUTATED, "nvfp4_linear", "mxfp4_linear", "fp8_weight_linear", "fused_linear"]
        and n not in ("w4a8_linear", "route_tokens", "experts_mlp", "rms_norm_add")
        and not n.startswith("fused_add")
    ],
)
def test_codes_and_scales_carry_no_gradient(name, device):
    args, kwargs = make_inputs(name, device)
    assert not any(t.requires_grad for t in run(name, leaves(args), kwargs))


@pytest.mark.parametrize("residual", [BF16, FP32])
@pytest.mark.parametrize("name", [f"fused_add_rms_norm_{format}" for format in (*FORMATS, "fp8_dual")])
def test_h_of_a_fused_quantizer_is_differentiable(name, residual, device):
    args = leaves(make_inputs(name, device, residual=residual)[0])
    *quantized, h = getattr(torch_blockops, name)(*args)
    assert not any(t.requires_grad for t in quantized)
    (grad,) = cotangents([h])
    expected = grad.to(BF16), grad, *map(torch.zeros_like, args[2:])
    assert_same_bits(torch.autograd.grad(h, args, grad, materialize_grads=True), expected)


def inplace_inputs(name, device):
    return make_inputs(name, device, **({"inv_freq": FP32} if name == "apply_rope_inplace" else {}))


@pytest.mark.parametrize("name", MUTATED)
def test_inplace_op_refuses_any_input_that_autograd_records(name, device):
    args, kwargs = inplace_inputs(name, device)
    before = snapshot(args)
    for i, leaf in enumerate(leaves(args)):
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
            for recorded in (leaf, leaf * 1):
                with pytest.raises((RuntimeError, ValueError), match=rf"^blockops\.{name}: "):
                    op(name)(*args[:i], recorded, *args[i + 1 :], **kwargs)
    assert_same_bits(args, before)


@pytest.mark.parametrize("name", MUTATED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inplace_op_runs_while_autograd_is_off(name, mode, device):
    outside, kwargs = inplace_inputs(name, device)
    with mode():
        verify(name, leaves(outside), kwargs)
        verify(name, lay_out(dense, outside), kwargs)


@pytest.mark.parametrize("name", MUTATED)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_inplace_op_bumps_the_versions_of_what_it_changes(name, mode, device):
    args, kwargs = make_inputs(name, device)
    versions = [t._version for t in args]
    with mode():
        run(name, args, kwargs)
    assert tuple(i for i, t in enumerate(args) if t._version != versions[i]) == MUTATED[name]


@pytest.mark.parametrize("name", MUTATED)
def test_backward_notices_that_a_saved_tensor_was_overwritten(name, device):
    args, kwargs = make_inputs(name, device)
    loss = (torch.ones((), device=device, requires_grad=True) * args[MUTATED[name][-1]]).sum()
    run(name, args, kwargs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_mode_is_refused_and_never_zero(device):
    x = torch.randn(2, 8, device=device)
    with pytest.raises(NotImplementedError, match="swiglu has no forward-mode"):
        torch.func.jvp(torch.ops.blockops.swiglu, (x, x), (x, x))


def test_rms_norm_add_has_the_gradients_of_its_two_steps(device):
    (x, residual, weight) = args = leaves(make_inputs("rms_norm_add", device)[0])
    results = run("rms_norm_add", args, {})[0], run("rms_norm", (x, weight), {})[0] + residual
    grads = cotangents(results[:1])
    assert_same_bits(*(torch.autograd.grad(each, args, grads) for each in results))
