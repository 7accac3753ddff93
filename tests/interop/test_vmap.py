"""torch.vmap, batched gradients and torch.func."""

import itertools

import oracles
import pytest
import torch
from op_inputs import MUTATED, POOLS, make_inputs
from samples import OPS, PRODUCTS
from tensors import FP32, FP64, map_tensors, tensors_in
from torch.utils._python_dispatch import TorchDispatchMode
from verify import as_tuple, assert_same_bits

import torch_blockops

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")

SWIZZLED, COLUMN = dict(scale_layout="swizzled"), dict(scale_layout="column")
# An op, options, and the sets of arguments that one call can map over. Every other set must be right too.
CASES = [
    ("rms_norm", dict(shape=(128,)), [{0}]),
    ("fused_add_rms_norm", {}, [{0}, {1}, {0, 1}]),
    ("fused_add_rms_norm_inplace", {}, [{1}, {0, 1}]),
    ("swiglu", dict(shape=()), [{0}, {1}, {0, 1}]),
    ("geglu", {}, [{0}, {0, 1}]),
    ("lp_normalize", dict(dim=0), [{0}]),
    ("l2_normalize_faithful", dict(dim=-2), [{0}]),
    *[(name, {}, [{0}]) for name in POOLS],
    ("apply_rope", {}, [{0}, {1}, {0, 1}, {2}, {0, 1, 2}]),
    ("apply_rope", dict(shape=(5, 4, 128), inv_freq=FP32), [{0, 1}, {0, 1, 2}]),
    ("apply_rope_inplace", {}, [{0}, {0, 1}, {0, 1, 2}]),
    ("apply_rope_table", dict(positions=None), [{0, 1}, {2, 3}, {0, 1, 2, 3}]),
    ("apply_rope_table_inplace", dict(shape=(5, 4, 128)), [{0, 1}, {0, 1, 4}]),
    ("qk_norm_rope", {}, [{0}, {0, 1}, {0, 1, 6}]),
    ("quantize_nvfp4", SWIZZLED, []),
    ("quantize_mxfp4", dict(shape=(128, 32), **SWIZZLED), [{0}]),
    ("dequantize_mxfp4", dict(shape=(128, 32), **SWIZZLED), [{0, 1}]),
    ("quantize_fp8", COLUMN, [{0}]),
    ("quantize_fp8", dict(shape=(128,), **COLUMN), [{0}]),
    ("quantize_fp8", dict(shape=(5, 130), block="128x128", **COLUMN), []),
    ("quantize_fp8_dual", dict(shape=(5, 130), block="128x128"), [{0}]),
    ("fused_add_rms_norm_nvfp4", {}, [{0, 1}]),
    ("dequantize_fp8", COLUMN, [{0}, {1}, {0, 1}]),
    ("nvfp4_global_scale", {}, []),
    ("dequantize_block_scaled", {}, []),
    ("fp8_linear", {}, [{0, 1}]),
    ("fp8_linear", COLUMN, []),
    ("nvfp4_linear", dict(bias=FP32), [{0}, {1}, {2}, {4}, {1, 2}, {1, 4}, {2, 4}, {1, 2, 4}]),
    ("nvfp4_linear", dict(inverse_global_scale=True), [{0}]),
    ("mxfp4_linear", dict(bias=FP32), [{0}, {1, 2}, {3}]),
    ("fp8_weight_linear", dict(shape=(3, 256), outputs=128, bias=FP32), [{0}, {1}, {2}, {1, 2}, {3}]),
    ("fp8_weight_linear", dict(shape=(3, 256)), [{0}]),
    ("fp8_weight_linear", dict(scaled_by="channel"), [{0}, {1}, {2}, {1, 2}]),
    ("fp8_weight_linear", dict(scaled_by="tensor"), [{0}, {1}]),
    ("fused_linear", dict(dtype=FP32, format="fp8", scaled_by="channel"), [{0}, {1, 2}]),
    ("w4a8_linear", {}, [{0, 1}, {2, 3}, {5}]),
    ("fused_linear", dict(dtype=FP32), [{0}, {6}, {0, 6}, {1, 2}, {4}, {1, 2, 4, 6}]),
    ("fused_linear", dict(dtype=FP32, plain=True, outputs=(16, 8, 8), activation=None), [{0}, {0, 6}]),
    ("decode_gated_delta", {}, [{4, 5}, {*range(6)}]),
    ("decode_attention", {}, [{3, 4}, {0, 1, 2, 3, 4}, {0, 1, 2, 3, 4, 11}, {*range(9)}]),
    ("decode_attention", dict(shared=True), [{0, 1, 2, 3, 4}]),
    ("sample_tokens", dict(top_k=5), [{0}, {1}, {0, 1}]),
]
# Their order of summing may follow the shape.
INEXACT = (*POOLS, "lp_normalize", *PRODUCTS, "decode_attention")
FLOAT_OPS = ["rms_norm", "fused_add_rms_norm", "swiglu", "geglu", "lp_normalize", *POOLS]
FLOAT_OPS += ["apply_rope", "apply_rope_table", "qk_norm_rope"]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "blockops":
            self.names.append(function._opname)
        return function(*args, **(kwargs or {}))


def as_function(name, kwargs):
    def function(*args):
        return *as_tuple(getattr(torch_blockops, name)(*args, **kwargs)), *(args[i] for i in MUTATED.get(name, ()))

    return function


def stacked(samples, dim):
    """Of tensors, or of lists of them."""
    return list(map(stacked, zip(*samples, strict=True), dim)) if isinstance(dim, list) else torch.stack(samples, dim)


def assert_vmap_equals_a_loop(name, samples, kwargs, mapped):
    """Returns how many calls it took. The batch is the second dimension, where there is one."""
    function = as_function(name, kwargs)
    samples = [[arg if i in mapped else samples[0][i] for i, arg in enumerate(args)] for args in samples]
    expected = [
        torch.stack(each) for each in zip(*(function(*map_tensors(torch.clone, s)) for s in samples), strict=True)
    ]
    dims = [
        map_tensors(lambda t: min(t.ndim, 1), [arg])[0] if i in mapped else None for i, arg in enumerate(samples[0])
    ]
    args = [each[0] if dim is None else stacked(each, dim) for dim, *each in zip(dims, *samples, strict=True)]
    with Calls() as calls:
        actual = torch.vmap(function, tuple(dims))(*map_tensors(torch.clone, args))
    if name in INEXACT:
        torch.testing.assert_close(actual, tuple(expected), atol=1e-5, rtol=2**-7)
    else:
        assert_same_bits(actual, expected)
    return len(calls.names)


@pytest.mark.parametrize("name, options, single", CASES, ids=[f"{case[0]}-{i}" for i, case in enumerate(CASES)])
def test_vmap_over_any_arguments(name, options, single, device):
    samples, (kwargs, *_) = zip(*(make_inputs(name, device, **options) for _ in range(3)), strict=True)
    tensors = [i for i, arg in enumerate(samples[0]) if tensors_in([arg])]
    changed = set(MUTATED.get(name, ()))
    for mapped in [*single, *({i} | changed for i in tensors), set(tensors)]:
        calls = assert_vmap_equals_a_loop(name, samples, kwargs, mapped)
        assert calls == 1 or mapped not in single, mapped


@pytest.mark.parametrize("name", OPS)
def test_every_op_has_a_rule(name):
    (args, kwargs), (other, _) = make_inputs(name, "cpu"), make_inputs(name, "cpu")
    assert_vmap_equals_a_loop(name, [args, other], kwargs, {0, *MUTATED.get(name, ())})


@pytest.mark.parametrize("shape", [(3,), (1, 3), (6,)])
def test_vmap_over_every_form_of_positions(shape, device):
    samples = [(*make_inputs("apply_rope", device)[0][:2], torch.randint(99, shape).to(device)) for _ in range(3)]
    for mapped in ({2}, {0, 1, 2}):
        assert assert_vmap_equals_a_loop("apply_rope", samples, {}, mapped) == 1


def test_vmap_over_one_tensor_of_a_list(device):
    x, gate, ups = (torch.randn(shape, device=device) for shape in [(2, 16), (8, 16), (3, 8, 16)])

    def function(up):
        return torch_blockops.fused_linear(x, (gate, up), activation="swiglu")

    torch.testing.assert_close(torch.vmap(function)(ups), torch.stack([function(up) for up in ups]))


def test_nested_vmap(device):
    x, weight = torch.randn(2, 3, 128, device=device), torch.randn(4, 128, device=device)
    over_rows = torch.vmap(torch_blockops.rms_norm, (1, None), 1)
    expected = torch.stack([torch_blockops.rms_norm(x, each) for each in weight])
    assert_same_bits(torch.vmap(over_rows, (None, 0))(x, weight), expected)


@pytest.mark.parametrize("name, mapped", [("rms_norm", 0), ("rms_norm", 1), ("apply_rope", 0)])
def test_an_empty_batch(name, mapped):
    args, kwargs = make_inputs(name, "cpu")
    function, dims = as_function(name, kwargs), tuple(0 if i == mapped else None for i in range(len(args)))
    outputs = torch.vmap(function, dims)(*(t[None][:0] if i == mapped else t for i, t in enumerate(args)))
    assert [t.shape for t in outputs] == [(0, *t.shape) for t in function(*args)]


@pytest.mark.parametrize(
    "function, shape",
    [
        (torch_blockops.rms_norm, (4,)),
        (torch_blockops.global_avg_pool, (2, 3, 4)),
        (torch_blockops.quantize_fp8_transposed, (2, 128)),
        (lambda x: torch_blockops.lp_normalize(x, dim=-2), (2, 3)),
    ],
)
def test_the_batch_does_not_hide_a_missing_dimension(function, shape):
    with pytest.raises(ValueError, match=r"^blockops\."):
        torch.vmap(function)(torch.ones(shape))


def test_what_is_changed_in_place_must_be_mapped():
    residual = torch.ones(8)
    with pytest.raises(ValueError, match="residual is changed in place"):
        torch.vmap(torch_blockops.fused_add_rms_norm_inplace, (0, None))(torch.ones(2, 8), residual)
    assert residual.eq(1).all()


def ours_and_oracle(name, device, small=False):
    """Each as a function of the float arguments, and then those."""
    shape = ((2, 2, 2, 4) if "rope" in name else (2, 2, 4)) if small else None
    args, kwargs = make_inputs(name, device, shape, FP64 if small else FP32)
    floats = [t for t in args if t is not None and t.is_floating_point()]
    rest = args[len(floats) :]

    def ours(*floats):
        return torch.cat([t.flatten() for t in as_tuple(getattr(torch_blockops, name)(*floats, *rest, **kwargs))])

    def oracle(*floats):
        arguments = map_tensors(lambda t: t.cpu(), (*floats, *rest))
        return torch.cat([t.flatten() for t in as_tuple(getattr(oracles, name)(*arguments, **kwargs))]).to(floats[0])

    return ours, oracle, floats


def assert_close(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, e, rtol=0, atol=2e-5 * e.abs().max().item())


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_backward_after_vmap(name, device):
    ours, oracle, floats = ours_and_oracle(name, device)
    for mapped in {0, len(floats) - 1}:
        args = [(torch.stack([t, -2 * t]) if i == mapped else t.clone()).requires_grad_() for i, t in enumerate(floats)]
        actual = torch.vmap(ours, tuple(0 if i == mapped else None for i in range(len(args))))(*args)
        expected = torch.stack([oracle(*args[:mapped], each, *args[mapped + 1 :]) for each in args[mapped]])
        grad = torch.randn_like(actual)
        assert_close(torch.autograd.grad(actual, args, grad), torch.autograd.grad(expected, args, grad))


@pytest.mark.parametrize("name", FLOAT_OPS)
@pytest.mark.parametrize("learned", [1, 4, 6])
def test_batched_gradients(name, learned, device):
    ours, oracle, floats = ours_and_oracle(name, device)
    leaves = [t.requires_grad_() for t in floats[:learned]]
    actual, exact = ours(*floats), oracle(*floats)
    grads = torch.randn(3, len(actual), device=device)
    expected = [torch.autograd.grad(exact, leaves, grad, retain_graph=True) for grad in grads]
    expected = [torch.stack(each) for each in zip(*expected, strict=True)]
    assert_close(torch.autograd.grad(actual, leaves, grads, retain_graph=True, is_grads_batched=True), expected)
    assert_close(torch.vmap(lambda grad: torch.autograd.grad(actual, leaves, grad, retain_graph=True))(grads), expected)


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_jacobians_and_hessians(name):
    ours, oracle, floats = ours_and_oracle(name, "cpu", small=True)
    jacobian, every = torch.autograd.functional.jacobian, tuple(range(len(floats)))
    expected = jacobian(oracle, tuple(floats))
    assert_close(jacobian(ours, tuple(floats), vectorize=True), expected)
    assert_close(torch.func.jacrev(ours, every)(*floats), expected)

    def loss(function):
        return lambda *args: function(*args).sin().sum()

    expected = torch.autograd.functional.hessian(loss(oracle), tuple(floats))
    actual = torch.func.jacrev(torch.func.grad(loss(ours), every), every)(*floats)
    assert_close(itertools.chain(*actual), itertools.chain(*expected))


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_gradients_by_sample(name, device):
    ours, oracle, (first, *shared) = ours_and_oracle(name, device)
    batch, grad = torch.stack([first, torch.randn_like(first)]), torch.randn_like(ours(first, *shared))
    by_sample = torch.func.grad(lambda *args: ours(*args) @ grad, tuple(range(1 + len(shared))))
    actual = torch.vmap(by_sample, (0, *[None] * len(shared)))(batch, *shared)
    for i, sample in enumerate(batch):
        args = [t.clone().requires_grad_() for t in (sample, *shared)]
        assert_close([t[i] for t in actual], torch.autograd.grad(oracle(*args), args, grad))


def test_autograd_sees_through_func_grad(device):
    ours, oracle, (x, weight) = ours_and_oracle("rms_norm", device)
    weight.requires_grad_()

    def of_penalty(function):
        slope = torch.func.grad(lambda x: function(x, weight).sin().sum())(x)
        return torch.autograd.grad(slope.square().sum(), weight)

    assert_close(of_penalty(ours), of_penalty(oracle))


def test_forward_mode_is_refused_under_and_over_backward_mode(device):
    x = torch.randn(8, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="rms_norm has no forward-mode"):
        torch.func.hessian(lambda x: torch_blockops.rms_norm(x).sin().sum())(x)
    y = torch_blockops.rms_norm(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.autograd.grad(y, x, torch.autograd.forward_ad.make_dual(torch.ones_like(x), torch.ones_like(x)))
