"""Autocast, activation checkpointing, inference mode, export, and the cost of importing their rules."""

import contextlib
import functools
import subprocess
import sys
import textwrap

import oracles
import pytest
import torch
from op_inputs import MUTATED, make_inputs
from samples import OPS
from tensors import BF16, FP16, FP32, FP64, map_tensors, randn
from test_vmap import FLOAT_OPS, Calls, as_function
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from verify import as_tuple, assert_accurate, assert_same_bits

import torch_blockops as ops


def outputs_and_gradients(name, args, kwargs):
    args = map_tensors(lambda t: t.clone().requires_grad_(name in FLOAT_OPS and t.is_floating_point()), args)
    outputs = as_function(name, kwargs)(*args)
    leaves = [t for t in args if isinstance(t, torch.Tensor) and t.requires_grad]
    return *outputs, *(torch.autograd.grad(outputs, leaves, [t.detach().cos() for t in outputs]) if leaves else ())


@pytest.mark.parametrize("name, dtype", [*((name, BF16) for name in OPS), *((name, FP32) for name in FLOAT_OPS)])
def test_autocast_changes_no_call_that_works_without_it(name, dtype, device):
    args, kwargs = make_inputs(name, device, dtype=dtype)
    expected = outputs_and_gradients(name, args, kwargs)
    with torch.autocast(device, BF16):
        for _ in range(2):
            assert_same_bits(outputs_and_gradients(name, args, kwargs), expected)


@pytest.mark.parametrize(
    "name, given, widened",
    [
        ("fused_add_rms_norm", (FP32, BF16), (FP32, FP32)),
        ("fused_add_rms_norm", (BF16, FP32), (BF16, FP32)),
        ("fused_add_rms_norm", (BF16, FP16), (BF16, FP32)),
        ("fused_add_rms_norm_fp8", (FP32, BF16), (FP32, FP32)),
        ("swiglu", (BF16, FP32), (FP32, FP32)),
        ("swiglu_mxfp8", (FP32, BF16), (FP32, FP32)),
        ("apply_rope", (FP32, BF16), (FP32, FP32)),
        ("apply_rope_table", (FP16, BF16), (FP32, FP32)),
        ("qk_norm_rope", (BF16, FP32), (FP32, FP32)),
    ],
)
def test_autocast_widens_a_mixed_pair(name, given, widened, device):
    args, kwargs = make_inputs(name, device)
    args = (args[0].to(given[0]), args[1].to(given[1]), *args[2:])
    expected = list(outputs_and_gradients(name, (args[0].to(widened[0]), args[1].to(widened[1]), *args[2:]), kwargs))
    if name in FLOAT_OPS:
        start = 1 if name == "swiglu" else 2
        expected[start : start + 2] = map(torch.Tensor.to, expected[start : start + 2], given)
    with torch.autocast(device, BF16):
        for _ in range(2):
            assert_same_bits(outputs_and_gradients(name, args, kwargs), expected)
        with torch.inference_mode():
            assert_same_bits(as_function(name, kwargs)(*args)[0], expected[0])
    if given != widened:
        with pytest.raises(TypeError, match="has dtype"):
            getattr(ops, name)(*args, **kwargs)


@pytest.mark.parametrize(
    "name, dtype",
    [
        *((name, FP32) for name in MUTATED if name != "decode_attention" and name[0] != "_"),
        ("swiglu", FP64),
        ("decode_attention", FP64),
    ],
)
def test_autocast_casts_neither_fp64_nor_what_is_changed_in_place(name, dtype, device):
    (first, *rest), kwargs = make_inputs(name, device)
    with torch.autocast(device, BF16), pytest.raises(TypeError, match="has dtype"):
        getattr(ops, name)(first.to(dtype), *rest, **kwargs)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast_gives_fused_linear_its_dtype(plain, dtype, device):
    args, kwargs = make_inputs("fused_linear", device, dtype=FP32, plain=plain)
    x, weights, *unchanged, residual = args
    narrow = [weight.to(dtype) for weight in weights] if plain else weights
    expected = ops.fused_linear(x.to(dtype), narrow, *unchanged, residual.to(dtype), **kwargs)
    with torch.autocast(device, dtype):
        for _ in range(2):
            assert_same_bits(ops.fused_linear(x, tuple(weights), *unchanged, residual, **kwargs), expected)
        y = ops.fused_linear(x.requires_grad_(), *args[1:], **kwargs)
    assert y.dtype == dtype and torch.autograd.grad(y.sum(), x)[0].any()


def test_autocast_gives_attention_the_dtype_of_its_cache(device):
    (q, k, *rest), kwargs = make_inputs("decode_attention", device, dtype=FP16)
    function = as_function("decode_attention", kwargs)
    expected = function(q, k, *map_tensors(torch.clone, rest))
    with torch.autocast(device, BF16):
        assert_same_bits(function(q.float(), k.float(), *rest), expected)


@pytest.mark.parametrize(
    "transform", [torch.vmap, functools.partial(torch.compile, backend="aot_eager", fullgraph=True)]
)
def test_autocast_widens_under_vmap_and_compile(transform, device):
    gate, up = randn((2, 128), FP32, device), randn((2, 128), BF16, device)
    with torch.autocast(device, BF16):
        y = transform(lambda *args: ops.swiglu(*args))(gate, up)
    assert y.dtype == FP32
    assert_accurate(y, oracles.swiglu(gate.cpu(), up.cpu()))


@pytest.mark.gpu
def test_a_repeated_call_under_autocast_skips_the_op(monkeypatch):
    gate, up = make_inputs("swiglu", "cuda")[0]
    with torch.autocast("cuda", BF16):
        first = ops.swiglu(gate, up)
        monkeypatch.setattr(torch.ops.blockops.swiglu, "default", None)
        assert_same_bits(ops.swiglu(gate, up), first)


class Layer(nn.Module):
    """Calls every differentiable op."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(128) for _ in range(4))
        self.linear = nn.Linear(128, 512)
        angles = torch.randn(64, 64)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, x):
        batch, length, _ = x.shape
        positions = torch.arange(length, device=x.device)
        q, k = self.linear(ops.rms_norm(x, self.weights[0])).unflatten(-1, (4, 128)).transpose(1, 2).chunk(2, 1)
        q, k = ops.apply_rope(q, k, positions.repeat(batch))
        q, k = ops.apply_rope_table(q, k, self.cos, self.sin, positions[None], interleaved=True)
        q, k = ops.qk_norm_rope(
            q, k, self.weights[1], self.weights[2], self.cos, self.sin, positions, interleaved=False
        )
        y, h = ops.fused_add_rms_norm(ops.swiglu(q, k).sum(1), x, self.weights[3])
        pooled = ops.global_avg_pool(y) + ops.global_max_pool(y) + ops.global_lp_pool(y)
        return ops.lp_normalize(y) * pooled + ops.l2_normalize_faithful(h)


KEEP_TWO = [torch.ops.blockops.fused_add_rms_norm.default, torch.ops.blockops.swiglu.default]
CHECKPOINTS = {
    "reentrant": dict(use_reentrant=True),
    "plain": dict(use_reentrant=False),
    "selective": dict(
        use_reentrant=False, context_fn=functools.partial(create_selective_checkpoint_contexts, KEEP_TWO)
    ),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_keeps_the_bits_of_every_gradient(kind, autocast, device):
    layer, x, grad = Layer().to(device), randn((2, 5, 128), FP32, device), randn((2, 5, 128), FP32, device)

    def step(function, watcher):
        layer.zero_grad()
        leaf = x.clone().requires_grad_()
        with torch.autocast(device, BF16, enabled=autocast):
            y = function(leaf)
        with watcher:
            y.backward(grad)
        return y, leaf.grad, *(weight.grad for weight in layer.parameters())

    expected, calls = step(layer, contextlib.nullcontext()), Calls()
    for watcher in (contextlib.nullcontext(), contextlib.nullcontext(), calls):
        assert_same_bits(step(functools.partial(checkpoint, layer, **CHECKPOINTS[kind]), watcher), expected)
    assert "qk_norm_rope" in calls.names and "_rms_norm_backward" in calls.names
    assert {"swiglu", "fused_add_rms_norm"}.isdisjoint(calls.names) == (kind == "selective")


@pytest.mark.parametrize(
    "name, saved",
    [
        ("rms_norm", [0, 1]),
        ("fused_add_rms_norm", [-1, 2]),
        ("swiglu", [0, 1]),
        ("apply_rope", [2]),
        ("apply_rope_table", [2, 3, 4]),
        ("qk_norm_rope", range(7)),
        ("lp_normalize", [0]),
        ("l2_normalize_faithful", [0]),
        ("global_avg_pool", []),
        ("global_max_pool", [0, -1]),
        ("global_lp_pool", [0]),
    ],
)
def test_what_is_saved_for_the_backward(name, saved):
    (first, *rest), kwargs = make_inputs(name, "cpu")
    addresses = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: addresses.append(t.data_ptr()), lambda t: t):
        outputs = as_tuple(getattr(ops, name)(first.requires_grad_(), *rest, **kwargs))
    assert addresses == [(first, *rest, *outputs)[i].data_ptr() for i in saved]


@pytest.mark.parametrize("name", OPS)
def test_inference_mode(name, device):
    args, kwargs = make_inputs(name, device)
    function = as_function(name, kwargs)
    expected = function(*map_tensors(torch.clone, args))
    for _ in range(2):
        with torch.inference_mode():
            outputs = function(*map_tensors(torch.clone, args))
        assert_same_bits(outputs, expected)
        assert all(t.is_inference() for t in outputs)


def test_training_after_inference_mode(device):
    layer, x = Layer().to(device), randn((2, 5, 128), FP32, device)
    with torch.inference_mode():
        expected = layer(x)
    y = layer(x)
    y.sum().backward()
    assert_same_bits(y, expected)
    assert not y.is_inference() and all(weight.grad.abs().sum() > 0 for weight in layer.parameters())


class Served(Layer):
    def forward(self, x):
        y, residual = super().forward(x), x.clone()
        y = ops.fused_add_rms_norm_inplace(y, residual)
        data, scales = ops.rms_norm_fp8(y, self.weights[0], scale_layout="column")
        scale = ops.nvfp4_global_scale(residual)
        codes = ops.quantize_nvfp4(residual, scale, scale_layout="swizzled")
        residual = ops.dequantize_nvfp4(*codes, scale, scale_layout="swizzled")
        return residual + ops.dequantize_fp8(data, scales, scale_layout="column")


def python(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def test_an_exported_program_takes_any_length_in_a_new_process(device, tmp_path):
    model = Served().to(device).requires_grad_(False)
    batch, length = torch.export.Dim("batch", max=64), torch.export.Dim("length", max=64)
    program = torch.export.export(model, (randn((2, 5, 128), FP32, device),), dynamic_shapes=[{0: batch, 1: length}])
    torch.export.save(program, tmp_path / "model.pt2")
    inputs = [randn((*tokens, 128), FP32, device) for tokens in [(1, 1), (2, 5), (3, 64)]]
    torch.save(inputs, tmp_path / "inputs.pt")
    script = """
        import os, sys, torch, torch_blockops
        os.chdir(sys.argv[1])
        model = torch.export.load("model.pt2").module()
        torch.save([model(x) for x in torch.load("inputs.pt")], "outputs.pt")
    """
    python(script, tmp_path)
    assert_same_bits(torch.load(tmp_path / "outputs.pt"), [model(x) for x in inputs])


def test_dtensor_is_not_imported_until_the_program_does_so():
    script = """
        import importlib.util, sys, torch, torch_blockops
        importlib.util.find_spec("torch.distributed.tensor")
        print([name in sys.modules for name in ("torch.distributed.tensor", "torch._dynamo")])
        from torch.distributed.tensor import DTensor
        rules = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
        print(torch.ops.blockops.rms_norm.default in rules, torch.cuda.is_initialized())
    """
    assert python(script).splitlines() == ["[False, False]", "True False"]


def test_a_torch_without_distributed_will_do():
    script = """
        import sys, torch
        torch.distributed.is_available = lambda: False
        sys.modules["torch.distributed.tensor"] = None
        import torch_blockops
        print(torch.vmap(torch_blockops.rms_norm)(torch.full((2, 4), 3.0).half()).sum().item())
    """
    assert python(script) == "8.0"
