"""A patched model's norms and SwiGLU quantize for the layers that train in FP8, which changes no bit."""

import copy
import pickle

import pytest
import torch
from tiny_families import tiny_family
from tiny_models import LAYERS, counted_ops, relative_error, tiny, token_ids
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tuning import IDS, adapted, gradients, lora, saved_by_autograd
from verify import assert_same_bits

import torch_blockops as ops
from torch_blockops.nn.fp8_training_linear import FP8TrainingLinear

PLAIN = "rms_norm_fp8", "fused_add_rms_norm_fp8", "swiglu_fp8"
DUAL = tuple(f"{name}_dual" for name in PLAIN)


@pytest.fixture(autouse=True)
def _repeatable_attention():
    """A GPU's fused attention sums its gradients in no fixed order."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def converted(model):
    return ops.fp8_training(ops.patch(model)).train()


def unfused(function):
    with pytest.MonkeyPatch.context() as patch, counted_ops() as counts:
        patch.setattr(FP8TrainingLinear, "any_exists", False)
        result = function()
    assert not any(counts[name] for name in PLAIN + DUAL)
    return result


def fused_calls(function, names=DUAL):
    """How often each op runs, having checked the results against those with 16-bit inputs to the layers."""
    with counted_ops() as counts:
        results = function()
    assert_same_bits(results, unfused(function))
    return tuple(counts[name] for name in names)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("steps", [(ops.patch, ops.fp8_training), (ops.fp8_training, ops.patch)])
def test_no_16_bit_output_is_written_in_either_order(steps, dtype, device):
    model, ids = steps[1](steps[0](tiny("qwen2", dtype, device))), token_ids(device, 3, 50)
    # Only the final norm is left, whose reader is the head.
    calls = fused_calls(lambda: gradients(model, ids), (*DUAL, "rms_norm", "fused_add_rms_norm", "swiglu"))
    assert calls == (LAYERS, LAYERS, LAYERS, 1, 0, 0)


@pytest.mark.parametrize("family, calls", [("phi3", (1, 1, 1)), ("gemma3_text", (1, 1, 0)), ("qwen2_moe", (1, 0, 1))])
def test_other_families(family, calls):
    """They have joined projections, a weight offset and GeGLU, and a router that reads a norm's output too."""
    model = converted(tiny_family(family))
    layers = model.config.num_hidden_layers
    assert fused_calls(lambda: gradients(model)) == tuple(layers * each for each in calls)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_autocast_and_checkpointing(is_reentrant, device):
    model, ids = converted(tiny("llama", device=device)), IDS.to(device)

    def step():
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        return [each.grad for each in model.parameters()]

    # The add of a 16-bit output to the fp32 residual stays apart.
    assert fused_calls(step) == (2 * LAYERS, 0, LAYERS)
    expected = step()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same_bits(step(), expected)


def test_the_transpose_is_written_only_for_a_weight_that_learns(device):
    model, ids = converted(tiny("llama", device=device)), IDS.to(device)
    for mode in (torch.no_grad, torch.inference_mode):
        assert fused_calls(mode()(lambda: model(ids).logits), PLAIN + DUAL) == (LAYERS,) * 3 + (0,) * 3
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("v_proj" in name or "post_attention_layernorm" in name)
    assert fused_calls(lambda: gradients(model, ids), PLAIN + DUAL) == (0, LAYERS, LAYERS, LAYERS, 0, 0)


def test_no_more_is_saved_for_the_backward_pass():
    model = converted(tiny("llama"))

    def saved_bytes():
        storages = [each.untyped_storage() for each in saved_by_autograd(lambda: model(IDS))]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    assert saved_bytes() == unfused(saved_bytes)


@pytest.mark.parametrize(
    "name, lost",
    [
        ("input_layernorm", (1, 0, 0)),
        ("self_attn", (1, 0, 0)),
        ("self_attn.k_proj", (1, 0, 0)),
        ("post_attention_layernorm", (0, 1, 0)),
        ("mlp", (0, 1, 0)),
        ("mlp.up_proj", (0, 1, 0)),
        ("mlp.act_fn", (0, 0, 1)),
        ("mlp.down_proj", (0, 0, 1)),
    ],
)
def test_a_hook_sees_tensors(name, lost):
    model, seen = converted(tiny("llama")), []

    def hook(module, args, kwargs, output):
        x = args[0] if args else kwargs["hidden_states"]
        seen.append((x.clone(), (output[0] if isinstance(output, tuple) else output).clone()))

    model.model.layers[0].get_submodule(name).register_forward_hook(hook, with_kwargs=True)
    assert fused_calls(lambda: gradients(model)) == tuple(LAYERS - each for each in lost)
    assert_same_bits(*seen)


def test_adapters_and_skipped_layers_get_tensors():
    model = converted(adapted(tiny("llama"), lora(["q_proj", "down_proj"])))
    assert fused_calls(lambda: gradients(model), PLAIN + DUAL) == (0, LAYERS, 0, 0, 0, 0)
    model = ops.fp8_training(ops.patch(tiny("llama")), skip="up_proj")
    assert fused_calls(lambda: gradients(model)) == (LAYERS, 0, LAYERS)


class Gained(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return self.mlp(x) * x.mean()


def test_a_module_that_reads_its_input_itself_gets_a_tensor():
    model = converted(tiny("llama"))
    model.model.layers[0].mlp = Gained(model.model.layers[0].mlp)
    assert fused_calls(lambda: gradients(model)) == (LAYERS, LAYERS - 1, LAYERS)


@pytest.mark.parametrize("restored", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_restored_model_fuses_in_a_process_that_converted_none(restored, monkeypatch):
    model = converted(tiny("llama"))
    monkeypatch.setattr(FP8TrainingLinear, "any_exists", False)
    model = restored(model)
    assert fused_calls(lambda: gradients(model)) == (LAYERS,) * 3


@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_compiled_layer_fuses_for_any_number_of_tokens(is_autocast, device):
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    model, graphs = converted(tiny("llama", device=device)).model, []

    def run(x, tables):
        with torch.autocast(device, torch.bfloat16, is_autocast):
            for layer in model.layers:
                x = layer(x, position_embeddings=tables)
        return x

    def record(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    compiled = torch.compile(run, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (130, 257):
        x = torch.randn(3, tokens, model.config.hidden_size, device=device, requires_grad=True)
        tables, grad = model.rotary_emb(x, torch.arange(tokens, device=device)[None]), torch.randn_like(x)
        leaves = [x, *model.layers.parameters()]
        ours, eager = (torch.autograd.grad(each(x, tables), leaves, grad) for each in (compiled, run))
        # On a GPU the traced attention may differ in a last bit, which can move a code.
        assert max(map(relative_error, ours, eager)) < (0.05 if device == "cuda" else 1e-6)
    forward, backward = ([graph.count(f"blockops.{name}.default") for name in DUAL] for graph in graphs)
    assert forward == ([2 * LAYERS, 0, LAYERS] if is_autocast else [LAYERS] * 3) and backward == [0] * 3


def test_the_input_crosses_the_edge_of_a_compiled_module():
    model = converted(tiny("llama"))
    expected = gradients(model)[1]
    first, second = model.model.layers[:2]
    first.mlp.compile(backend="aot_eager", fullgraph=True)
    second.self_attn.k_proj.compile(backend="aot_eager", fullgraph=True)
    assert relative_error(gradients(model)[1], expected) < 1e-5


def test_the_input_crosses_a_graph_break():
    model = converted(tiny("llama"))
    for layer in model.model.layers:
        for child in (layer.self_attn.k_proj, layer.mlp.down_proj):
            child._compiled_call_impl = torch.compiler.disable(child._call_impl)
    compiled = torch.compile(model, backend="aot_eager")
    assert relative_error(gradients(compiled)[1], gradients(model)[1]) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize("backend", ["inductor", "blockops"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_compiled_model_trains(backend, is_checkpointed, device):
    model, ids = converted(tiny("llama", device=device)), token_ids(device, 3, 50)
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    # With `kernels` installed, the stock attention sets a global, which Dynamo refuses under a checkpoint.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        ours, eager = (gradients(each, ids, use_cache=False)[1] for each in (compiled, model))
    # A last bit that the compiler moves can move a code.
    assert relative_error(ours, eager) < 0.05
