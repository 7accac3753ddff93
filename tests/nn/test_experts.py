"""Quantized experts against each family's stock module, in fp64 with the decoded weights."""

import copy
import functools
import pickle

import pytest
import torch
from stored_models import decoded_parameters, names_of, with_parameters
from tiny_families import tiny_family
from tiny_models import relative_error, token_ids

import torch_blockops as ops
from torch_blockops.nn import experts as experts_module
from torch_blockops.nn.experts import QuantizedExperts

COUNT, WIDTH, IDS = 4, 128, token_ids("cpu")
# The usual form, one that is transposed, interleaved and biased, one with GELU, and one without a gate.
FAMILIES = "qwen3_moe", "gpt_oss", "gemma4_text", "nemotron_h"


@functools.cache
def built(family, format):
    original = tiny_family(family)
    model = ops.quantize(copy.deepcopy(original), format)
    exact = with_parameters(copy.deepcopy(original).double(), decoded_parameters(model, original))
    exact.set_experts_implementation("eager")
    return model, exact.requires_grad_(False)


def pair(family="gpt_oss", format="nvfp4", device="cpu"):
    name = names_of(built(family, format)[0], QuantizedExperts)[0]
    ours, exact = (copy.deepcopy(each.get_submodule(name)) for each in built(family, format))
    return ours.to(device), exact


def routing(tokens):
    weights, index = torch.rand(tokens, COUNT).topk(2)
    return torch.randn(tokens, WIDTH), index, weights


def results(experts, x, index, weights, device="cpu", dtype=torch.float64):
    """The output, and the gradients of the input and of the routing weights."""
    x, weights = (each.to(device, dtype).requires_grad_() for each in (x.detach(), weights.detach()))
    y = experts(x, index.to(device), weights)
    return [each.cpu() for each in (y, *torch.autograd.grad(y, (x, weights), y.detach().cos()))]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tokens", [1, 37])
def test_outputs_and_gradients(family, format, tokens, device):
    (ours, exact), inputs = pair(family, format, device), routing(tokens)
    assert max(map(relative_error, results(ours, *inputs, device, torch.float32), results(exact, *inputs))) < 1e-5


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(tokens, autocast, device):
    (ours, exact), inputs, dtype = pair(device=device), routing(tokens), torch.float32 if autocast else torch.bfloat16
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        actual = results(ours.to(dtype), *inputs, device, dtype)
    assert actual[0].dtype is dtype and max(map(relative_error, actual, results(exact, *inputs))) < 0.03


@pytest.fixture
def fused_calls(monkeypatch):
    """The keywords of each call of the op, which the CPU takes too."""
    calls = []
    monkeypatch.setattr(experts_module, "FUSED_ON", ("cpu", "cuda"))
    monkeypatch.setattr(experts_module, "experts_mlp", lambda *a, **k: calls.append(k) or ops.experts_mlp(*a, **k))
    return calls


@pytest.mark.parametrize(
    "family, format, activation",
    [
        ("qwen3_moe", "nvfp4", "swiglu"),
        ("gpt_oss", "mxfp4", "clamped_swiglu"),
        ("gemma4_text", "fp8", "geglu"),
        ("lfm2_moe", "nvfp4", "swiglu"),
        ("nemotron_h", "nvfp4", None),
    ],
)
@pytest.mark.parametrize("tokens", [1, 37])
def test_the_op_runs_where_it_has_the_activation(family, format, activation, tokens, device, fused_calls):
    (ours, exact), (x, index, weights) = pair(family, format, device), routing(tokens)
    # Large enough to be clamped.
    x, ours = 8 * x.bfloat16(), pickle.loads(pickle.dumps(ours))
    with torch.no_grad():
        for name, bias in exact.named_parameters():
            if name.endswith("bias"):
                ours.get_parameter(name).copy_(bias.normal_())
        y = ours(x.to(device), index.to(device), weights.to(device))
    assert relative_error(y.cpu(), exact(x.double(), index, weights.double())) < 0.01
    assert [each["activation"] for each in fused_calls] == [activation] * bool(activation)


@pytest.mark.full
def test_llama4s_experts_take_their_shares_of_the_rows_on_the_op(device, fused_calls, monkeypatch):
    monkeypatch.setattr(experts_module, "has_kernels", lambda device: True)
    (ours, exact), x = pair("llama4_text", device=device), torch.randn(COUNT * 9, WIDTH).bfloat16()
    assert relative_error(ours(x.to(device)).cpu(), exact(x.double())) < 0.01 and len(fused_calls) == 1


@pytest.mark.parametrize("format, family", [("nvfp4", "qwen3_moe"), ("mxfp4", "gpt_oss"), ("fp8", "qwen3_moe")])
def test_fp8_activations_apply_only_where_they_are_faster(format, family, device, fused_calls, monkeypatch):
    monkeypatch.setattr(experts_module, "has_kernels", lambda device: True)
    monkeypatch.setattr(experts_module, "_least_fp8_picks", lambda: 2)
    model = ops.quantize(copy.deepcopy(original := tiny_family(family)), format, activations="fp8")
    exact = with_parameters(original.double(), decoded_parameters(model, original))
    exact.set_experts_implementation("eager")
    name = names_of(model, QuantizedExperts)[0]
    ours, exact = pickle.loads(pickle.dumps(model.get_submodule(name))).to(device), exact.get_submodule(name)
    for fewer, learns in [(1, False), (0, True), (0, False)]:
        x, index, weights = routing(ours.num_experts - fewer)
        y = ours(x.to(device, torch.bfloat16).requires_grad_(learns), index.to(device), weights.to(device))
        assert relative_error(y.cpu(), exact(x.double(), index, weights.double())) < 0.1
    ours.train()(x.to(device, torch.bfloat16), index.to(device), weights.to(device))
    assert [each["fp8_activations"] for each in fused_calls] == [False, False, format != "fp8", False]


def test_a_changed_activation_and_a_hook_are_obeyed(fused_calls):
    def check(ours, exact):
        assert relative_error(ours(*inputs), exact(inputs[0].double(), *inputs[1:])) < 1e-5

    inputs, (ours, exact) = routing(3), pair()
    ours.weightless.limit = exact.limit = 0.25
    check(ours, exact)
    assert fused_calls.pop()["limit"] == 0.25
    ours.weightless._apply_gate = exact._apply_gate = lambda joined: joined[..., ::2] * joined[..., 1::2]
    check(ours, exact)
    ours, exact = pair("qwen3_moe")
    ours.weightless.act_fn = exact.act_fn = torch.nn.GELU()
    check(ours, exact)
    ours, _ = pair("qwen3_moe")
    ours.down_proj.register_forward_hook(lambda module, args, y: 0 * y)
    assert not ours(*inputs).any() and not fused_calls


@pytest.mark.parametrize("fused_on", [(), ("cpu",)], ids=["parts", "op"])
@pytest.mark.parametrize(
    "family, name, value",
    [
        ("gpt_oss", "limit", 0.25),
        ("gpt_oss", "_apply_gate", lambda joined: joined[..., ::2]),
        ("qwen3_moe", "act_fn", torch.nn.ReLU()),
        ("lfm2_moe", "act_fn", torch.nn.functional.relu),
    ],
)
def test_the_activation_is_set_as_on_the_stock_module(family, name, value, fused_on, monkeypatch):
    monkeypatch.setattr(experts_module, "FUSED_ON", fused_on)
    (ours, exact), (x, index, weights) = pair(family), routing(3)
    for each in (ours, exact):
        setattr(each, name, value)
    assert getattr(ours, name) is value
    assert relative_error(ours(x, index, weights), exact(x.double(), index, weights)) < 1e-5


def test_a_routing_that_does_not_fit_is_refused():
    (ours, _), (x, index, weights) = pair(), routing(COUNT)
    for given in ((), (index,)):
        with pytest.raises(TypeError, match="need both"):
            ours(x, *given)
    with pytest.raises(ValueError, match="shape of top_k_index"):
        ours(x, index[:2], weights[:2])
    with pytest.raises(ValueError, match="shape of top_k_weights"):
        ours(x, index[:, :1], weights)


def test_all_tokens_on_one_expert_and_no_tokens(device):
    (ours, exact), (x, index, weights) = pair(device=device), routing(20)
    inputs = x, torch.full_like(index[:, :1], 2), weights[:, :1]
    assert max(map(relative_error, results(ours, *inputs, device, torch.float32), results(exact, *inputs))) < 1e-5
    assert results(ours, x[:0], index[:0], weights[:0], device, torch.float32)[0].shape == (0, WIDTH)


@pytest.mark.parametrize("tokens", [2, 20])
def test_an_index_out_of_range_adds_nothing(tokens, device):
    (ours, exact), (x, index, weights) = pair(device=device), routing(tokens)
    absent = torch.tensor([[-1], [COUNT + 3]]).repeat(tokens // 2, 1)
    inputs = x, torch.cat([index[:, :1], absent], 1), weights
    y, grad_x, grad_weights = results(ours, *inputs, device, torch.float32)
    assert (
        max(map(relative_error, (y, grad_x, grad_weights[:, :1]), results(exact, x, index[:, :1], weights[:, :1])))
        < 1e-5
    )
    assert not grad_weights[:, 1].any()


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_nan_token_leaves_the_others(tokens, device):
    (ours, exact), (x, index, weights) = pair(device=device), routing(tokens)
    x[0, 7] = torch.nan
    y = results(ours, x, index, weights, device, torch.float32)[0]
    assert y[0].isnan().all() and relative_error(y[1:], results(exact, x[1:], index[1:], weights[1:])[0]) < 1e-5


@pytest.mark.gpu
def test_one_cuda_graph_serves_any_routing():
    (ours, exact), held, inputs = pair(device="cuda"), [each.cuda() for each in routing(8)], routing(8)
    with torch.no_grad():
        ours(*held)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = ours(*held)
    for tensor, values in zip(held, inputs, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert relative_error(y.cpu(), results(exact, *inputs)[0]) < 1e-5


def test_no_decoded_weight_is_saved_and_the_gradient_follows_functional_call():
    (ours, exact), inputs, saved = pair(), routing(9), []
    blank = copy.deepcopy(ours)
    for buffer in blank.buffers():
        buffer.view(torch.uint8).zero_()
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        actual = results(
            lambda *args: torch.func.functional_call(blank, ours.state_dict(), args), *inputs, dtype=torch.float32
        )
    assert max(map(relative_error, actual, results(exact, *inputs))) < 1e-5
    assert max(each.numel() for each in saved if each.itemsize > 1) < WIDTH * WIDTH


@pytest.mark.parametrize("family", ["llama4_text", "gpt_oss"])
def test_copies_pickles_and_generation(family):
    model, exact = built(family, "nvfp4")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(IDS).logits, model(IDS).logits)
    assert torch.equal(model.generate(IDS, max_new_tokens=3), exact.generate(IDS, max_new_tokens=3))


@pytest.mark.parametrize("fused_on", [(), pytest.param(("cpu",), marks=pytest.mark.full)], ids=["parts", "op"])
def test_compiled(fused_on, monkeypatch):
    monkeypatch.setattr(experts_module, "FUSED_ON", fused_on)
    (ours, exact), inputs = pair(), routing(2)
    torch._dynamo.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert max(map(relative_error, results(compiled, *inputs, dtype=torch.float32), results(exact, *inputs))) < 1e-5


@pytest.mark.filterwarnings("ignore:blockops.quantize. only")
@pytest.mark.parametrize(
    "skip, quantized",
    [("down_proj", []), ("gate_proj", []), ("0.mlp.experts.gate_up_proj", [1]), ("shared_experts.down_proj", [0, 1])],
)
def test_a_skipped_projection_is_not_quantized_with_its_experts(skip, quantized):
    model = ops.quantize(tiny_family("glm4_moe", first_k_dense_replace=0), "mxfp4", skip=skip)
    assert names_of(model, QuantizedExperts) == [f"model.layers.{each}.mlp.experts" for each in quantized]


def test_a_state_with_plain_experts_brings_them_back():
    """Release 0.1.0 left the experts. A state that is not quantized at all is refused."""
    original = tiny_family("gpt_oss")
    earlier, model = (ops.quantize(copy.deepcopy(original), "nvfp4", skip=skip) for skip in (["experts"], []))
    with pytest.raises(RuntimeError, match="these experts are quantized"):
        model.load_state_dict(original.state_dict(), strict=False)
    model.load_state_dict(earlier.state_dict())
    assert not names_of(model, QuantizedExperts) and torch.equal(model(IDS).logits, earlier(IDS).logits)
