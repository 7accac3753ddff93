import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounter, EagerAndRecordGraphs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_blockops
from examples import llama_block as llama

MODES = ["bf16", "fp8", "nvfp4", "nvfp4 weights"]
PLAIN_NORMS = ["bf16", "nvfp4 weights"]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def inputs_of(tokens, device, dtype=torch.bfloat16):
    return llama.random_inputs(llama.SMALL, 2, tokens, device, dtype)


def block_and_twin(mode, device):
    block = llama.Block(llama.SMALL, device).requires_grad_(False)
    twin = llama.Twin(block)
    if mode == "nvfp4":
        return llama.NVFP4Block(block, inputs_of(32, device)), twin
    if mode == "nvfp4 weights":
        return llama.NVFP4WeightsBlock(block), twin
    return llama.FP8Block(block) if mode == "fp8" else block, twin


def traced_calls(mode):
    """The graph's calls, a line to each of our ops. Indexing is left out: torch versions spell it differently."""
    recorder = EagerAndRecordGraphs()
    torch.compile(block_and_twin(mode, "cpu")[0], backend=recorder, fullgraph=True)(*inputs_of(8, "cpu"))
    (graph,) = recorder.graphs
    text = ""
    for node in graph.graph.nodes:
        if str(node.target).startswith("blockops."):
            text += "\n" + str(node.target).removesuffix(".default")
        elif node.op.startswith("call") and (name := getattr(node.target, "__name__", node.target)) != "getitem":
            text += " " + name
    return text.strip()


def test_bf16_graph():
    assert_expected_inline(
        traced_calls("bf16"),
        """\
blockops.fused_add_rms_norm linear view transpose split_with_sizes
blockops.apply_rope_table scaled_dot_product_attention transpose flatten linear
blockops.fused_add_rms_norm linear chunk
blockops.swiglu linear""",
    )


def test_fp8_graph():
    assert_expected_inline(
        traced_calls("fp8"),
        """\
blockops.fused_add_rms_norm_fp8
blockops.fp8_linear view transpose split_with_sizes
blockops.apply_rope_table scaled_dot_product_attention transpose flatten
blockops.quantize_fp8
blockops.fp8_linear
blockops.fused_add_rms_norm_fp8
blockops.fp8_linear chunk
blockops.swiglu_fp8
blockops.fp8_linear""",
    )


def test_nvfp4_graph():
    assert_expected_inline(
        traced_calls("nvfp4"),
        """\
blockops.fused_add_rms_norm_nvfp4
blockops.dequantize_nvfp4 linear view transpose split_with_sizes
blockops.apply_rope_table scaled_dot_product_attention transpose flatten
blockops.nvfp4_global_scale
blockops.quantize_nvfp4
blockops.dequantize_nvfp4 linear
blockops.fused_add_rms_norm_nvfp4
blockops.dequantize_nvfp4 linear chunk
blockops.swiglu_nvfp4
blockops.dequantize_nvfp4 linear""",
    )


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("mode", MODES)
def test_block_agrees_with_twin(mode, tokens, device):
    block, twin = block_and_twin(mode, device)
    inputs = inputs_of(tokens, device)
    assert llama.relative_error(block(*inputs), twin(*inputs), inputs) <= llama.TOLERANCES[mode]


@pytest.mark.parametrize("mode", MODES)
def test_one_graph_serves_every_length(mode, device):
    block, _ = block_and_twin(mode, device)
    counter = CompileCounter()
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (5, 16, 131, 300):
        inputs = inputs_of(tokens, device)
        torch.testing.assert_close(compiled(*inputs), block(*inputs), rtol=0, atol=0)
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_reduce_overhead(mode):
    block, _ = block_and_twin(mode, "cuda")
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    # The first call warms up and the second records. New inputs show that the replays compute.
    for _ in range(4):
        inputs = inputs_of(48, "cuda")
        torch.compiler.cudagraph_mark_step_begin()
        assert llama.relative_error(compiled(*inputs), block(*inputs), inputs) <= llama.TOLERANCES["bf16"]
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def training_step(block, inputs):
    """Returns a function from a module to its gradients for these inputs."""
    leaves = [inputs[0].requires_grad_(), inputs[1].requires_grad_(), *block.parameters()]
    upstream = [torch.randn_like(inputs[0]) for _ in range(2)]
    return lambda module: torch.autograd.grad(module(*inputs), leaves, upstream)


def assert_near(gradients, references, tolerance):
    for gradient, reference in zip(gradients, references, strict=True):
        assert (gradient - reference).norm() <= tolerance * reference.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, llama.TOLERANCES["bf16"])])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_agree_with_twin(compiled, dtype, tolerance, device):
    block = llama.Block(llama.SMALL, device, dtype)
    step = training_step(block, inputs_of(19, device, dtype))
    backend = "inductor" if device == "cuda" else "aot_eager"
    ours = torch.compile(block, backend=backend, fullgraph=True, dynamic=dtype is torch.float32) if compiled else block
    assert_near(step(ours), step(llama.Twin(block)), tolerance)


def test_second_derivatives_and_batched_gradients_agree_with_twin():
    block, (x, *others) = llama.Block(llama.SMALL, "cpu", torch.float32), inputs_of(5, "cpu", torch.float32)
    leaves, upstream = [x.requires_grad_(), block.qkv, block.attention_norm], torch.randn(2, *x.shape)

    def gradients(module):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            y, _ = module(x, *others)
        batched = torch.autograd.grad(y, leaves, upstream, is_grads_batched=True, retain_graph=True)
        first = torch.autograd.grad(y, leaves, upstream[0], create_graph=True)
        return *batched, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    assert_near(gradients(block), gradients(llama.Twin(block)), 1e-4)


def test_gradients_under_autocast(device):
    block = llama.Block(llama.SMALL, device, torch.float32)
    step = training_step(block, inputs_of(19, device, torch.float32))
    assert_near(step(torch.autocast(device, torch.bfloat16)(block)), step(llama.Twin(block)), llama.TOLERANCES["bf16"])


class Allocations(TorchDispatchMode):
    """The most bytes that ops' outputs held at once. A reference's temporaries, which no kernel has, stay unseen."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.ops = weakref.WeakSet(), 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **(kwargs or {}))
        self.live |= self.storages(outputs) - self.storages((args, kwargs))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        self.ops.add(op.overloadpacket)
        return outputs

    @staticmethod
    def storages(tree):
        return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


def test_training_copies_nothing_and_needs_a_fifth_less_memory_than_the_twin(monkeypatch):
    # On the CPU, PyTorch's norm saves fp32 intermediates. Ours saves its input alone, as PyTorch's does on CUDA.
    monkeypatch.setattr(llama.F, "rms_norm", lambda x, shape, weight, eps: torch_blockops.rms_norm(x, weight, eps))
    block = llama.Block(llama.SMALL, "cpu")
    # As many tokens as hidden values: LLaMA-3-8B's proportions at 4096 tokens.
    step = training_step(block, llama.random_inputs(llama.SMALL, 1, llama.SMALL.hidden, "cpu"))
    with Allocations() as ours:
        step(block)
    with Allocations() as twin:
        step(llama.Twin(block))
    assert ours.peak <= 0.8 * twin.peak
    assert not ours.ops & {torch.ops.aten.cat, torch.ops.aten.clone, torch.ops.aten.copy_, torch.ops.aten.zeros}


def test_script_passes():
    root = Path(__file__).parents[2]
    path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    script = subprocess.run(
        [sys.executable, root / "examples/llama_block.py"],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert script.returncode == 0, script.stdout + script.stderr
    assert "bf16: blockops in the compiled graph: fused_add_rms_norm, apply_rope_table," in script.stdout
    assert "fp8: blockops in the compiled graph: fused_add_rms_norm_fp8, fp8_linear," in script.stdout
    assert "nvfp4: blockops in the compiled graph: fused_add_rms_norm_nvfp4," in script.stdout
    assert "nvfp4 weights: blockops in the compiled graph: fused_add_rms_norm, nvfp4_linear," in script.stdout
    assert ("reference" in script.stdout) != torch.cuda.is_available()


@pytest.mark.parametrize(
    ("op", "broken", "failing_modes"),
    [
        ("apply_rope_table", lambda q, k, cos, sin, interleaved: (q, k), MODES),
        (
            "fused_add_rms_norm",
            lambda x, r, w, eps: torch.ops.blockops.fused_add_rms_norm(x, r, None, eps),
            PLAIN_NORMS,
        ),
        ("swiglu_nvfp4", lambda gate, up, scale: torch.ops.blockops.swiglu_nvfp4(up, gate, scale), ["nvfp4"]),
        ("fp8_linear", lambda x, xs, w, ws, dtype: torch.ops.blockops.fp8_linear(x, xs.flip(0), w, ws), ["fp8"]),
        ("nvfp4_global_scale", lambda x: torch.tensor(torch.nan), ["nvfp4"]),
    ],
    ids=["no rotation", "no norm weight", "gate and up swapped", "scales of other rows", "NaN"],
)
def test_script_fails_when_an_op_is_wrong(op, broken, failing_modes, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(llama, "compile_and_list_ops", lambda block, backend: (block, []))
    monkeypatch.setattr(torch_blockops, op, broken)
    assert llama.main() == 1
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines() if "ABOVE" in line] == failing_modes
