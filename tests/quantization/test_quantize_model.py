import copy

import pytest
import torch
import torch.nn.functional as F
from rewriting import Rewriting
from tiny_models import FAMILIES, LAYERS, relative_error, tiny, token_ids, transformers

import torch_blockops as ops
from torch_blockops.nn import FP8Linear, NVFP4Linear

IDS = token_ids("cpu")


def decoded(data, scales, rows):
    """In fp64, from the format's definition."""
    every = scales.double().repeat_interleave(rows, -2).repeat_interleave(128, -1)
    return data.double() * every[..., : data.shape[-2], : data.shape[-1]]


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, FP8Linear)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("width", "outputs"), [(512, 256), (200, 72)])
def test_the_layer_and_its_gradients(dtype, width, outputs, device):
    linear = torch.nn.Linear(width, outputs, device=device, dtype=dtype)
    layer, x = FP8Linear.from_linear(linear), torch.randn(2, 7, width, device=device, dtype=dtype, requires_grad=True)
    layer.activations = "fp8"
    weight, y = decoded(layer.weight, layer.weight_scale_inv, 128), layer(x)
    assert y.dtype is dtype
    assert relative_error(weight, linear.weight) < 0.04
    assert relative_error(y, F.linear(decoded(*ops.quantize_fp8(x), 1), weight, linear.bias.double())) < 5e-3
    assert torch.equal(layer(x.detach()), y)
    y.backward(grad := torch.randn_like(y))
    assert relative_error(x.grad, grad.double() @ weight) < 5e-3
    assert relative_error(layer.bias.grad, grad.double().sum((0, 1))) < 5e-3


def test_a_cast_leaves_the_codes_and_autocast_sets_the_result(device):
    layer = FP8Linear.from_linear(torch.nn.Linear(128, 16))
    moved = copy.deepcopy(layer).to(device, torch.float16)
    assert [t.dtype for t in moved.state_dict().values()] == [torch.float16, torch.float8_e4m3fn, torch.float32]
    assert torch.equal(moved.weight_scale_inv.cpu(), layer.weight_scale_inv)
    with torch.autocast(device, torch.bfloat16):
        assert moved(torch.ones(1, 128, device=device)).dtype is torch.bfloat16


@pytest.mark.parametrize("layer_class", [FP8Linear, NVFP4Linear])
def test_an_added_buffer_is_an_ordinary_one(layer_class):
    layer = layer_class(16, 3)
    layer.register_buffer("gain", torch.ones(3, dtype=torch.bfloat16))
    layer.register_buffer("mask", torch.zeros(3, dtype=torch.bool))
    layer.half().load_state_dict(layer.state_dict() | {"mask": torch.ones(3)})
    assert layer.gain.dtype is torch.float16 and layer.mask.all()


def test_a_state_dict_loads_unless_it_is_unquantized():
    linear, fresh, x = torch.nn.Linear(200, 16), FP8Linear(200, 16), torch.randn(3, 200)
    fresh.load_state_dict(FP8Linear.from_linear(linear).state_dict())
    with pytest.raises(RuntimeError, match=r"weight is torch\.float32"):
        fresh.load_state_dict(linear.state_dict(), strict=False)
    assert torch.equal(fresh(x), FP8Linear.from_linear(linear)(x))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_decoder_is_quantized_and_the_head_is_not(family, device):
    stock, ids = tiny(family, torch.bfloat16, device), token_ids(device)
    model = copy.deepcopy(stock)
    assert ops.quantize(ops.quantize(model, "fp8"), "fp8") is model
    assert len(quantized_names(model)) == 7 * LAYERS
    assert type(model.lm_head) is torch.nn.Linear
    assert relative_error(model(ids).logits, stock(ids).logits) < 0.15
    assert model.generate(ids, max_new_tokens=2).shape == (2, 18)


@pytest.mark.parametrize("convert", [copy.copy, ops.patch])
def test_the_backend_quantizes_each_activation_once_where_it_is_made(convert, device):
    torch._dynamo.reset()
    model, ids = ops.quantize(convert(tiny("llama", device=device)), "fp8"), token_ids(device)
    assert ops.explain(model, ids) == {
        "rms_norm_fp8": 1,
        "fused_add_rms_norm_fp8": 2 * LAYERS - 1,
        "swiglu_fp8": LAYERS,
        "quantize_fp8": LAYERS,  # attention's output
        "fp8_linear": 7 * LAYERS,
        "apply_rope_table": LAYERS,
        "fused_add_rms_norm": 1,  # before the head
    }
    compiled = torch.compile(model, backend="blockops" if device == "cuda" else Rewriting(), fullgraph=True)
    # A last bit can move a code, so this is a share of what FP8 itself costs.
    cost = relative_error(model(ids).logits, tiny("llama", device=device)(ids).logits)
    assert relative_error(compiled(ids).logits, model(ids).logits) < cost / 2


def test_an_activation_that_needs_a_gradient_is_still_quantized_once():
    torch._dynamo.reset()
    model, x = ops.quantize(tiny("llama"), "fp8"), torch.randn(2, 5, 128, requires_grad=True)
    counts = ops.explain(model, inputs_embeds=x)
    assert (counts["quantize_fp8"], counts["fp8_linear"]) == (4 * LAYERS, 7 * LAYERS)
    compiled = torch.compile(model, backend=Rewriting(), fullgraph=True)
    ours, eager = (torch.autograd.grad(run(inputs_embeds=x).logits.square().sum(), x)[0] for run in (compiled, model))
    assert relative_error(ours, eager) < 0.05


@pytest.mark.parametrize(
    ("skip", "left"), [(["down_proj"], 2), ("mlp", 6), (["layers.0", "model.layers.1.self_attn.o_proj"], 8)]
)
def test_skip(skip, left):
    assert len(quantized_names(ops.quantize(tiny("llama"), "fp8", skip=skip))) == 7 * LAYERS - left


def test_a_classifier_keeps_its_head():
    model = ops.quantize(transformers.LlamaForSequenceClassification(tiny("llama").config), "fp8")
    assert (len(quantized_names(model)), type(model.score)) == (7 * LAYERS, torch.nn.Linear)


def test_a_plain_module_keeps_what_it_shares():
    embedding, shared, head = torch.nn.Embedding(8, 16), torch.nn.Linear(16, 16), torch.nn.Linear(16, 8)
    head.weight = embedding.weight
    model = ops.quantize(torch.nn.Sequential(embedding, shared, shared, head), "fp8")
    assert isinstance(model[1], FP8Linear) and model[1] is model[2] and model[3] is head


def test_transformers_reads_what_is_saved(tmp_path):
    pytest.importorskip("accelerate")
    model = tiny("qwen2")
    config = model.config
    ops.quantize(model, "fp8", skip=["down_proj"]).save_pretrained(tmp_path)
    assert not hasattr(config, "quantization_config")
    decoding = transformers.FineGrainedFP8Config(dequantize=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=decoding)
    ours, theirs = model.model.layers[1].mlp, loaded.model.layers[1].mlp
    assert (
        relative_error(theirs.up_proj.weight, decoded(ours.up_proj.weight, ours.up_proj.weight_scale_inv, 128)) < 1e-6
    )
    assert torch.equal(theirs.down_proj.weight, ours.down_proj.weight)


def test_partial_blocks_warn_when_saved_and_load_into_a_fresh_model(tmp_path):
    model, fresh = (ops.quantize(tiny("llama", hidden_size=192, initializer_range=size), "fp8") for size in (0.05, 1.0))
    with pytest.warns(UserWarning, match="not multiples of 128"):
        model.save_pretrained(tmp_path)
    fresh.load_state_dict(pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors"))
    assert torch.equal(fresh(IDS).logits, model(IDS).logits)


@torch.no_grad()
def test_layers_whose_weights_their_owner_reads_are_left():
    encoder = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(16, 2, batch_first=True), torch.nn.Linear(16, 4))
    assert quantized_names(ops.quantize(encoder.eval(), "fp8")) == ["1"]
    config = transformers.T5Config(vocab_size=96, d_model=16, d_ff=32, d_kv=8, num_layers=1, num_heads=2)
    t5 = ops.quantize(transformers.T5ForConditionalGeneration(config), "fp8")
    assert t5(IDS, decoder_input_ids=IDS).logits.isfinite().all()


def test_an_error_leaves_the_model_as_it_was():
    model = tiny("llama")
    with pytest.raises(ValueError, match="format"):
        ops.quantize(model, "int8")
    with pytest.raises(ValueError, match="'proj', which names no module"):
        ops.quantize(model, "fp8", skip=["proj"])
    model.model.layers[1].mlp.down_proj.weight.data[3, 5] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj\.weight holds NaN"):
        ops.quantize(model, "fp8")
    assert not quantized_names(model) and all(parameter.requires_grad for parameter in model.parameters())
    with pytest.raises(TypeError, match="float64"):
        ops.quantize(tiny("llama", torch.float64), "fp8")
    with model.model.layers[0].mlp.up_proj.register_forward_hook(print), pytest.raises(ValueError, match="has hooks"):
        ops.quantize(model, "fp8")
    with pytest.raises(ValueError, match="meta device"):
        ops.quantize(model.to("meta"), "fp8")
    with pytest.raises(ValueError, match=r"no torch\.nn\.Linear"):
        ops.quantize(torch.nn.ReLU(), "fp8")
