import copy
import math
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import torch_blockops as ops
from torch_blockops.nn import Llama3Scaling, RMSNorm, RotaryEmbedding, YarnScaling

LLAMA_3 = Llama3Scaling(factor=8.0, original_max_position_embeddings=8192)
YARN = YarnScaling(factor=4.0, original_max_position_embeddings=32768)
SCALINGS = [pytest.param(None, id="plain"), pytest.param(LLAMA_3, id="llama3"), pytest.param(YARN, id="yarn")]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "arguments",
    [(48,), (48, 1e-5), (48, 0.0), ([5, 48],), ((3, 5, 48), 1e-6), (48, None, False), ((5, 48), None, False)],
)
def test_norm_stands_in_for_torchs(arguments, dtype, device):
    ours, theirs = (
        RMSNorm(*arguments, device=device, dtype=dtype),
        torch.nn.RMSNorm(*arguments, device=device, dtype=dtype),
    )
    assert repr(ours) == repr(theirs)
    assert_same(ours.state_dict(), theirs.state_dict())
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    ours.load_state_dict(theirs.state_dict())
    # As small as the root of the default eps, so that a wrong default shows.
    size = 1e-8 if dtype is torch.float64 else 3e-4
    x = (size * torch.randn(5, 3, 48, device=device, dtype=dtype)).transpose(0, 1).requires_grad_()
    upstream = torch.randn_like(x)

    def results(norm):
        y = norm(x)
        return y, *torch.autograd.grad(y, [x, *norm.parameters()], upstream)

    for got, expected in zip(results(ours), results(theirs), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert (got - expected).double().norm() <= 4 * torch.finfo(dtype).eps * expected.double().norm()


@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(48,), (5, 48)])
def test_norm_adds_a_residual(shape, residual_dtype, device):
    norm = RMSNorm(shape, 0.1, device=device)
    torch.nn.init.normal_(norm.weight)
    x = torch.randn(3, 5, 48, device=device, dtype=torch.bfloat16)
    residual = torch.randn_like(x, dtype=residual_dtype)
    y, h = norm(x, residual=residual)
    assert_same(h, x + residual)
    torch.testing.assert_close(y, torch.rms_norm(h.float(), shape, norm.weight, 0.1).bfloat16())
    assert [part.shape for part in norm(x[:0], residual=residual[:0])] == [(0, 5, 48)] * 2


@pytest.mark.parametrize(
    ("shape", "given", "message"),
    [
        (8, [(2, 4)], r"x is \[2, 4\], but must be \[..., 8\]"),
        (8, [()], r"x is \[\], but"),
        ((2, 4), [(4, 2)], r"x is \[4, 2\], but must be \[..., 2, 4\]"),
        ((2, 4), [(2, 4), (4, 2)], r"residual is \[4, 2\], but must be \[2, 4\]"),
    ],
)
def test_norm_refuses_other_shapes(shape, given, message):
    with pytest.raises(ValueError, match=message):
        RMSNorm(shape, elementwise_affine=False)(**dict(zip(("x", "residual"), map(torch.ones, given), strict=False)))


def test_norm_takes_a_nested_tensor():
    x, norm = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged), RMSNorm(8)
    torch.testing.assert_close(norm(x).values(), norm(x.values()))
    torch.testing.assert_close([t.values() for t in norm(x, residual=x)], list(norm(x.values(), residual=x.values())))


def test_a_star_import_leaves_torchs_nn():
    names = {"nn": torch.nn}
    exec("from torch_blockops import *", names)
    assert names["nn"] is torch.nn


def llama3_frequency(frequency, factor=8, low=1, high=4):
    """By wavelength, as Meta defines it, for a context of 8192."""
    wavelength = 2 * math.pi / frequency
    if wavelength < 8192 / high:
        return frequency
    if wavelength > 8192 / low:
        return frequency / factor
    smooth = (8192 / wavelength - low) / (high - low)
    return (1 - smooth) * frequency / factor + smooth * frequency


def yarn_frequencies(base, factor, first, last):
    slowed = [min(max((i - first) / (last - first), 0), 1) for i in range(64)]
    return [base ** (-i / 64) * (1 - share + share / factor) for i, share in enumerate(slowed)]


PLAIN = [500000 ** (-i / 64) for i in range(64)]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("base", "scaling", "frequencies", "magnitude"),
    [
        (500000, None, PLAIN, 1),
        (500000, LLAMA_3, [llama3_frequency(each) for each in PLAIN], 1),
        (
            500000,
            Llama3Scaling(factor=16, original_max_position_embeddings=8192, low_freq_factor=2, high_freq_factor=2),
            [llama3_frequency(each, 16, 2, 2) for each in PLAIN],
            1,
        ),
        # The pair that turns n times is 64 ln(32768 / 2 pi n) / ln(1e6): 23.6 for n = 32, and 39.7 for n = 1.
        (1e6, YARN, yarn_frequencies(1e6, 4, 23, 40), 1.138629436),
        # The limits are the turns of pairs 16.25 and 40.5.
        (
            1e4,
            YarnScaling(
                factor=32,
                original_max_position_embeddings=4096,
                beta_fast=4096 / math.tau / 1e4 ** (16.25 / 64),
                beta_slow=4096 / math.tau / 1e4 ** (40.5 / 64),
                attention_factor=0.9,
                truncate=False,
            ),
            yarn_frequencies(1e4, 32, 16.25, 40.5),
            0.9,
        ),
        # No pair turns 32 times in so short a context, and pair 16.1 turns once.
        (1e4, YarnScaling(factor=2, original_max_position_embeddings=64), yarn_frequencies(1e4, 2, 0, 17), 1.069314718),
    ],
    ids=["plain", "llama3", "llama3 with no blend", "yarn", "yarn with every option", "yarn on a short context"],
)
def test_rope_turns_by_the_defined_angles(base, scaling, frequencies, magnitude, interleaved, device):
    rope = RotaryEmbedding(128, base, interleaved=interleaved, scaling=scaling)
    positions = torch.tensor([0, 1, 5000, 131071], device=device)
    angles = positions[:, None] * torch.tensor(frequencies, dtype=torch.float64, device=device)
    turn = magnitude * torch.exp(1j * angles)
    torch.testing.assert_close(rope.cos_sin(positions), (turn.real.float(), turn.imag.float()), rtol=0, atol=1e-6)

    def pairs(heads):
        u, v = heads[..., :128].unflatten(-1, (64, 2)).unbind(-1) if interleaved else heads[..., :128].chunk(2, -1)
        return torch.complex(u.double(), v.double())

    q, k = torch.rand(2, 3, 4, 144, device=device), torch.rand(2, 1, 4, 144, device=device)
    for got, given in zip(rope(q, k, positions), (q, k), strict=True):
        torch.testing.assert_close(pairs(got), pairs(given) * turn, rtol=0, atol=3e-5)
        assert_same(got[..., 128:], given[..., 128:])


def test_tables_fit_the_table_op(device):
    rope = RotaryEmbedding(32, interleaved=False, scaling=YARN)
    q, positions = torch.rand(2, 3, 5, 32, device=device), torch.randint(100000, (2, 5), device=device)
    got = ops.apply_rope_table(q, q, *rope.cos_sin(positions), interleaved=False)
    torch.testing.assert_close(got, rope(q, q, positions), rtol=0, atol=3e-5)


@pytest.mark.parametrize(
    ("make", "arguments", "name"),
    [
        *[(RotaryEmbedding, {"rotary_dim": value}, "rotary_dim") for value in (0, 7, 8.0)],
        *[(RotaryEmbedding, {"base": value}, "base") for value in (1, math.nan, math.inf)],
        (RotaryEmbedding, {"scaling": {"rope_type": "yarn"}}, "scaling"),
        (Llama3Scaling, {"factor": 0.5}, "factor"),
        (Llama3Scaling, {"low_freq_factor": 0}, "low_freq_factor"),
        (Llama3Scaling, {"low_freq_factor": 5}, "high_freq_factor"),
        (YarnScaling, {"factor": math.nan}, "factor"),
        (YarnScaling, {"original_max_position_embeddings": 0}, "original_max_position_embeddings"),
        (YarnScaling, {"beta_slow": 0}, "beta_slow"),
        (YarnScaling, {"beta_fast": 0.5}, "beta_fast"),
        (YarnScaling, {"attention_factor": 0}, "attention_factor"),
    ],
)
def test_bad_rope_settings_are_refused(make, arguments, name):
    rope, scaling = {"rotary_dim": 8, "interleaved": True}, {"factor": 2, "original_max_position_embeddings": 64}
    with pytest.raises((ValueError, TypeError), match=f"nn.{make.__name__}: {name} is .*, but must be"):
        make(**(rope if make is RotaryEmbedding else scaling) | arguments)


class Layer(torch.nn.Module):
    def __init__(self, scaling):
        super().__init__()
        self.norm, self.rope = RMSNorm(64), RotaryEmbedding(64, 5e5, interleaved=False, scaling=scaling)

    def forward(self, x, positions):
        return self.rope(*self.norm(x, residual=x.flip(0)), positions)


def inputs_of(device, tokens=5):
    return torch.randn(tokens, 3, 64, device=device, requires_grad=True), torch.randint(
        131072, (tokens,), device=device
    )


def step(layer, x, positions):
    q, k = layer(x, positions)
    return q, k, *torch.autograd.grad((q, k), x, (x.detach(), x.detach()))


def on_meta(scaling):
    with torch.device("meta"):
        return Layer(scaling)


def emptied(scaling, device):
    layer = on_meta(scaling).to(torch.bfloat16).to_empty(device=device)
    layer.norm.reset_parameters()
    return layer


def assigned(scaling, device):
    """Like FSDP and checkpoint loaders, this moves the parameters and tells no module."""
    layer = on_meta(scaling)
    layer.load_state_dict({"norm.weight": torch.ones(64, device=device)}, assign=True)
    return layer


def made_for_inference(scaling, device):
    layer = Layer(scaling).to(device)
    with torch.inference_mode(), torch.device(device):
        layer.rope = Layer(scaling).rope
    return layer


def used_for_inference(scaling, device):
    layer = assigned(scaling, device)
    with torch.inference_mode():
        layer(*inputs_of(device))
    return layer


def used_on_fakes(scaling, device):
    layer = assigned(scaling, device)
    with FakeTensorMode(allow_non_fake_inputs=True):
        layer(*inputs_of(device))
    return layer


def cast(scaling, device):
    return Layer(scaling).to(device, torch.bfloat16).half().type(torch.bfloat16)


def copied(scaling, device):
    return copy.deepcopy(Layer(scaling).to(device))


def pickled(scaling, device):
    return pickle.loads(pickle.dumps(Layer(scaling).to(device)))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(
    "make", [cast, emptied, assigned, made_for_inference, used_for_inference, used_on_fakes, copied, pickled]
)
def test_modules_work_as_fresh_ones(make, scaling, device, dirty_allocations):
    layer, inputs = make(scaling, device), inputs_of(device)
    assert list(layer.state_dict()) == ["norm.weight"]
    assert_same(step(layer, *inputs), step(Layer(scaling).to(device), *inputs))


@pytest.mark.parametrize(("make", "scaling"), [(emptied, None), (emptied, YARN), (assigned, LLAMA_3), (assigned, YARN)])
def test_one_graph_serves_every_length(make, scaling, device):
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(make(scaling, device), backend=counter, fullgraph=True, dynamic=True)
    frames = []
    for tokens in (5, 9, 130):
        inputs = inputs_of(device, tokens)
        torch.testing.assert_close(step(compiled, *inputs), step(Layer(scaling).to(device), *inputs))
        frames.append(counter.frame_count)
    assert frames[0] == frames[-1]


@pytest.mark.parametrize("make", [emptied, assigned])
def test_compiled_modules_do_not_share_frequencies(make):
    inputs = inputs_of("cpu")
    for scaling in (LLAMA_3, Llama3Scaling(factor=32.0, original_max_position_embeddings=8192)):
        compiled = torch.compile(make(scaling, "cpu"), backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(*inputs), Layer(scaling)(*inputs))


def test_a_first_call_under_torch_func_keeps_no_wrapper():
    layer, fresh, (x, positions) = copied(YARN, "cpu"), Layer(YARN), inputs_of("cpu")

    def gradient(module):
        return torch.func.grad(lambda x: (module(x, positions)[0] ** 3).sum())

    torch.func.grad(lambda x: gradient(layer)(x).sum())(x)
    torch.testing.assert_close(gradient(layer)(x), gradient(fresh)(x))


@pytest.mark.parametrize("make", [emptied, assigned])
def test_export(make, device):
    layer, inputs = make(YARN, device), inputs_of(device)
    exported = torch.export.export(layer, inputs_of(device)).module()
    torch.testing.assert_close(exported(*inputs), layer(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("make", [emptied, assigned])
@torch.no_grad()
def test_first_call_in_a_cuda_graph(make):
    layer, fresh, (x, positions) = make(YARN, "cuda"), Layer(YARN).cuda(), inputs_of("cuda")
    expected = fresh(x, positions)
    layer.norm(x, residual=x.flip(0))  # Loads the kernel for this weight's dtype.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = layer(x, positions)
    # Nothing in the graph has run yet, so a tensor kept from the capture would be unwritten.
    assert_same(layer(x, positions), expected)
    x.normal_()
    positions += 7
    graph.replay()
    torch.testing.assert_close(outputs, fresh(x, positions))


@pytest.mark.gpu
@pytest.mark.parametrize("make", [emptied, assigned])
@torch.no_grad()
def test_reduce_overhead(make):
    compiled, fresh = torch.compile(make(YARN, "cuda"), fullgraph=True, mode="reduce-overhead"), Layer(YARN).cuda()
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        inputs = inputs_of("cuda")
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(compiled(*inputs), fresh(*inputs))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
