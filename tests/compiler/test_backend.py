"""`backend="blockops"` and `explain` as a whole. Each rule has a file of its own."""

import subprocess
import sys
import textwrap

import pytest
import torch
import torch.nn.functional as F
from rewriting import Rewriting, assert_agrees, rewritten
from tiny_models import FAMILIES, LAYERS, assert_as_accurate_as_stock, relative_error, tiny, token_ids
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad

import torch_blockops as ops
from torch_blockops.compiler import backend as our_backend

_LLAMA = {"rms_norm": 1, "fused_add_rms_norm": 2 * LAYERS, "apply_rope_table": LAYERS, "swiglu": LAYERS}
COUNTS = dict.fromkeys(("llama", "mistral", "qwen2"), _LLAMA) | {
    "qwen3": {"rms_norm": 1, "fused_add_rms_norm": 2 * LAYERS, "qk_norm_rope": LAYERS, "swiglu": LAYERS},
    "gemma3": {"rms_norm": 1 + 2 * LAYERS, "fused_add_rms_norm": 2 * LAYERS, "qk_norm_rope": LAYERS, "geglu": LAYERS},
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    with config.patch(compile_threads=1):
        yield


def norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_its_ops_and_the_stock_accuracy(family, device):
    # On the CPU, one family is enough for Inductor's slow builds.
    backend = "blockops" if device == "cuda" or family == "qwen3" else Rewriting()

    def convert(model):
        assert ops.explain(model, token_ids(device)) == COUNTS[family]
        return torch.compile(model, backend=backend, fullgraph=True)

    assert_as_accurate_as_stock(family, device, convert)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@torch.no_grad()
@pytest.mark.full
def test_dynamic_shapes_take_one_graph(family, device):
    model, backend = tiny(family, device=device), Rewriting()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for batch, length in ((3, 12), (5, 17)):
        ids = token_ids(device, batch, length)
        assert relative_error(compiled(ids, use_cache=False).logits, model(ids).logits) < 1e-5
    assert (backend.graphs, backend.counts) == (1, COUNTS[family])


@pytest.mark.full
def test_checkpointed_layers_are_rewritten():
    def convert(model):
        model.train().gradient_checkpointing_enable()
        return torch.compile(model, backend=backend, fullgraph=True)

    backend = Rewriting()
    # The stock attention sets a context variable, which would break the graph.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert_as_accurate_as_stock("llama", "cpu", convert)
    assert backend.counts == _LLAMA | {"rms_norm": 1 + LAYERS, "fused_add_rms_norm": LAYERS}


def test_a_patched_model_is_fused_further():
    assert ops.explain(ops.patch(tiny("qwen3")), token_ids("cpu")) == COUNTS["qwen3"]


@pytest.mark.gpu
@torch.no_grad()
def test_graphed_generation_gives_the_stock_tokens():
    model, options = tiny("llama", device="cuda"), {"max_new_tokens": 12, "do_sample": False}
    expected = model.generate(token_ids("cuda"), **options)
    settings = pytest.importorskip("transformers").CompileConfig(backend="blockops", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    actual = model.generate(token_ids("cuda"), **options, cache_implementation="static", compile_config=settings)
    assert torch.equal(actual, expected)
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False) is not None
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.full
def test_it_is_found_without_an_import():
    script = """
        import sys, torch
        assert "torch_blockops" not in sys.modules
        compiled = torch.compile(lambda x: torch.rms_norm(x, [4]), backend="blockops")
        compiled(torch.ones(2, 4))
        with torch.profiler.profile() as profile:
            compiled(torch.ones(2, 4))
        print("blockops::rms_norm" in {event.name for event in profile.events()})
    """
    output = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, stdout=subprocess.PIPE).stdout
    assert output.split()[-1] == b"True"


def test_mode_and_options_reach_inductor_and_nothing_global_changes(monkeypatch):
    from torch._inductor import compile_fx

    seen, before = [], (config.get_config_copy(), torch._dynamo.config.get_config_copy())
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda graph, _, config_patches, **__: seen.append(config_patches) or graph
    )
    for settings in ({"mode": "reduce-overhead"}, {"options": {"max_autotune": True}}):
        torch.compile(norm, backend="blockops", **settings)(torch.ones(2, 8))
    assert seen == [{"triton.cudagraphs": True}, {"max_autotune": True}]
    assert before == (config.get_config_copy(), torch._dynamo.config.get_config_copy())


@pytest.mark.full
def test_a_cached_compile_follows_the_rules(monkeypatch):
    def uses_our_op(backend):
        torch._dynamo.reset()
        _, (code,) = run_and_get_code(torch.compile(norm, backend=backend), torch.ones(2, 8))
        return "blockops.rms_norm" in code

    assert [uses_our_op(backend) for backend in ("blockops", "inductor", "blockops")] == [True, False, True]
    monkeypatch.setattr(our_backend, "RULES", [])
    assert not uses_our_op("blockops")


def test_forward_mode_is_left():
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(F.silu(forward_ad.make_dual(x, x.cos())) * x).tangent

    assert rewritten(tangent, torch.randn(3, 8), learns=False) == {}


def test_a_transform_is_left():
    assert rewritten(torch.func.vmap(lambda x: F.silu(x) * x.cos()), torch.randn(3, 8)) == {}


def test_autocast(device):
    def block(x, w):
        with torch.autocast(device, torch.bfloat16):
            y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1) @ w
            return F.silu(y) * (y @ w)

    assert rewritten(block, *torch.randn(2, 8, 8, device=device)) == {"rms_norm": 1, "swiglu": 1}


def test_rows_that_depend_on_data():
    def select(x):
        rows = x[x[:, 0] > 0]
        return (F.silu(norm(rows + rows.sin())) * rows).sum(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_agrees(torch.compile(select, backend=Rewriting(), fullgraph=True), select, [torch.randn(9, 8)], False)


@pytest.mark.full
def test_explain_counts_across_graph_breaks_every_time():
    def twice(x, *, model):
        y = norm(x)
        torch._dynamo.graph_break()
        return norm(y * model)

    assert [ops.explain(twice, torch.ones(rows, 8), model=2) for rows in range(2, 12)] == [{"rms_norm": 2}] * 10
    torch.compile(twice, backend=(backend := Rewriting()))(torch.ones(2, 8), model=2)
    assert backend.graphs == 2
    assert ops.explain(torch.sin, torch.ones(2)) == {}
