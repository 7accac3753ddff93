import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from rewriting import Rewriting
from stored_models import decoded_layer, names_of, same_bytes, with_weights
from tiny_models import FAMILIES, LAYERS, relative_error, tiny, token_ids
from torch.utils._python_dispatch import TorchDispatchMode

import torch_blockops as ops
from torch_blockops.nn import NVFP4Linear


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_layer_and_its_gradients(dtype, device):
    linear = torch.nn.Linear(144, 72, device=device, dtype=dtype)
    layer, x = NVFP4Linear.from_linear(linear), torch.randn(2, 7, 144, device=device, dtype=dtype, requires_grad=True)
    weight, y = decoded_layer(layer), layer(x)
    assert y.dtype is dtype
    assert relative_error(weight, linear.weight) < 0.1
    assert relative_error(y, F.linear(x.double(), weight, linear.bias.double())) < 5e-3
    y.backward(grad := torch.randn_like(y))
    assert relative_error(x.grad, grad.double() @ weight) < 5e-3
    assert relative_error(layer.bias.grad, grad.double().sum((0, 1))) < 5e-3


@pytest.mark.parametrize("options", [{}, {"scale_rule": "max"}, {"global_scale": torch.tensor(0.003)}])
def test_its_state_is_the_quantizers_output(options):
    linear = torch.nn.Linear(64, 24, bias=False)
    g = options.get("global_scale", linear.weight.detach().abs().max() / 2688)
    data, scales = ops.quantize_nvfp4(linear.weight, g, scale_rule=options.get("scale_rule", "mse"))
    state = NVFP4Linear.from_linear(linear, **options).state_dict()
    assert list(state) == ["weight_packed", "weight_scale", "weight_global_scale"]
    assert all(map(same_bytes, state.values(), (data, scales, 1 / g.reshape(1))))


def test_a_call_is_one_op_and_one_graph(device):
    layer, x, called = NVFP4Linear.from_linear(torch.nn.Linear(32, 8)).to(device), torch.randn(3, 32).to(device), []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.append(func)
            return func(*args, **(kwargs or {}))

    with Recording(), torch.no_grad():
        y = layer(x)
    assert called == [torch.ops.blockops.nvfp4_linear.default]
    torch._dynamo.reset()
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), y)


def loaded(fresh, layer, **options):
    fresh.load_state_dict(layer.state_dict(), **options)
    return fresh


@pytest.mark.parametrize(
    "remake",
    [
        pytest.param(lambda layer, device: copy.deepcopy(layer), id="deepcopy"),
        pytest.param(lambda layer, device: pickle.loads(pickle.dumps(layer)), id="pickle"),
        pytest.param(lambda layer, device: layer.to("cpu", torch.bfloat16).to(device).half(), id="cast"),
        pytest.param(lambda layer, device: loaded(NVFP4Linear(32, 8, False, device), layer), id="load"),
        pytest.param(lambda layer, device: loaded(NVFP4Linear(32, 8, False, "meta"), layer, assign=True), id="assign"),
        pytest.param(
            lambda layer, device: loaded(NVFP4Linear(32, 8, False, "meta").to_empty(device=device), layer), id="empty"
        ),
    ],
)
def test_it_keeps_its_bits_though_the_reciprocal_loses_one(remake, device):
    candidates = torch.linspace(1e-4, 2e-4, 100)
    g = candidates[1 / (1 / candidates) != candidates][0].to(device)
    layer = NVFP4Linear.from_linear(torch.nn.Linear(32, 8, bias=False, device=device), global_scale=g)
    x = torch.randn(5, 32, device=device)
    expected = layer(x)
    assert torch.equal(remake(layer, device)(x), expected)


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_sees_a_state_dict_loaded_later():
    first, second = (torch.nn.Linear(64, 16, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    second.weight *= 5
    layer, other, x = NVFP4Linear.from_linear(first), NVFP4Linear.from_linear(second), first.weight[:2].clone()
    expected = other(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, expected)


def test_the_layer_refuses_a_width_or_a_state_that_does_not_fit():
    with pytest.raises(ValueError, match="in_features is 24, but must be a multiple of 16"):
        NVFP4Linear.from_linear(torch.nn.Linear(24, 8))
    layer = NVFP4Linear(32, 8)
    with pytest.raises(RuntimeError, match="load, then quantize"):
        layer.load_state_dict(torch.nn.Linear(32, 8).state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"weight_scale is torch\.uint8"):
        layer.load_state_dict(layer.state_dict() | {"weight_scale": layer.weight_scale.view(torch.uint8)})
    assert not layer(torch.ones(32)).any()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_model_is_the_stock_one_with_decoded_weights(family, device):
    stock, ids = tiny(family, device=device), token_ids(device)
    model = ops.quantize(copy.deepcopy(stock), "nvfp4")
    weights = {name: decoded_layer(model.get_submodule(name)) for name in names_of(model, NVFP4Linear)}
    assert len(weights) == 7 * LAYERS and type(model.lm_head) is torch.nn.Linear
    assert all(relative_error(weight, stock.get_submodule(name).weight) < 0.09 for name, weight in weights.items())
    expected = with_weights(stock, weights)(ids).logits
    assert relative_error(model(ids).logits, expected) < 1e-5
    assert relative_error(ops.patch(model)(ids).logits, expected) < 1e-5


def test_the_backend_fuses_around_the_layers(device):
    torch._dynamo.reset()
    model, ids, backend = ops.quantize(tiny("llama", device=device), "nvfp4"), token_ids(device), Rewriting()
    compiled = torch.compile(model, backend="blockops" if device == "cuda" else backend, fullgraph=True)
    assert relative_error(compiled(ids).logits, model(ids).logits) < 1e-5
    counts = ops.explain(model, ids) if device == "cuda" else backend.counts
    assert (counts["nvfp4_linear"], counts["swiglu"], counts["fused_add_rms_norm"]) == (7 * LAYERS, LAYERS, 2 * LAYERS)


def test_fused_projections_share_the_scale_of_their_largest_value(device):
    stock = tiny("llama", device=device).requires_grad_(False)
    attention, mlp = stock.model.layers[0].self_attn, stock.model.layers[0].mlp
    attention.k_proj.weight[3, 5], attention.o_proj.weight[0, 0], mlp.up_proj.weight[1, 1] = -21, 42, 10.5
    mlp.gate_proj.weight.zero_()
    layer = ops.quantize(stock, "nvfp4").model.layers[0]
    scales = {name.split(".")[1]: t.item() for name, t in layer.state_dict().items() if name.endswith("global_scale")}
    assert scales.pop("down_proj") > 2688
    assert scales == {"q_proj": 128, "k_proj": 128, "v_proj": 128, "o_proj": 64, "gate_proj": 256, "up_proj": 256}


def test_the_default_rule_has_less_error_than_max():
    weight = tiny("llama").model.layers[0].mlp.down_proj.weight
    models = [ops.quantize(tiny("llama"), "nvfp4", **options) for options in ({}, {"scale_rule": "max"})]
    default, by_max = (relative_error(decoded_layer(each.model.layers[0].mlp.down_proj), weight) for each in models)
    assert default < 0.9 * by_max


def test_a_layer_whose_width_does_not_fit_stays_and_is_named():
    with pytest.warns(UserWarning, match=r"multiple of 16: model\.layers\.0\.mlp\.down_proj, model\.layers\.1\.mlp"):
        model = ops.quantize(tiny("llama", intermediate_size=40), "nvfp4")
    assert len(names_of(model, NVFP4Linear)) == 6 * LAYERS
    assert "model.layers.0.mlp.down_proj" in model.config.quantization_config["ignore"]


def test_quantize_refuses():
    model = tiny("llama")
    with pytest.raises(ValueError, match="scale_rule of fp8 is 'mse'"):
        ops.quantize(model, "fp8", scale_rule="mse")
    with pytest.raises(ValueError, match="multiple of 16"):
        ops.quantize(torch.nn.Sequential(torch.nn.Linear(24, 8)), "nvfp4")
    with pytest.raises(ValueError, match="a format other than nvfp4"):
        ops.quantize(ops.quantize(tiny("llama"), "fp8"), "nvfp4")
    model.model.layers[1].self_attn.v_proj.weight.data[3, 5] = -torch.inf
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.v_proj\.weight holds NaN or infinity"):
        ops.quantize(model, "nvfp4")
    assert not names_of(model, NVFP4Linear)
