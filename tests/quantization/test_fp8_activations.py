"""4-bit layers with `activations="fp8"`. On the CPU the layers are told that FP8 is faster, and run the references."""

import copy
import pickle

import format_oracles
import pytest
import torch
from rewriting import Rewriting
from tiny_families import tiny_family
from tiny_models import FAMILIES, LAYERS, counted_ops, relative_error, tiny, token_ids
from verify import assert_same_bits, verify

import torch_blockops as ops
from benchmarks import first_token
from torch_blockops.models.fp8_inputs import children_given
from torch_blockops.nn import MXFP4Linear, NVFP4Linear, fp4_linear
from torch_blockops.nn.quantized_linear import QuantizedLinear

BF16, LEAST_ON_THE_CPU = torch.bfloat16, 16
QUANTIZERS = "rms_norm_fp8", "fused_add_rms_norm_fp8", "swiglu_fp8", "quantize_fp8"
LEAST_FP8_ROWS = fp4_linear.least_fp8_rows


@pytest.fixture
def least(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(fp4_linear, "least_fp8_rows", lambda _, width: None if width % 64 else LEAST_ON_THE_CPU)
        return LEAST_ON_THE_CPU
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    return LEAST_FP8_ROWS(torch.device("cuda", 0), 128)


@pytest.fixture
def ids(device, least):
    return token_ids(device, 4, least // 4 + 1)


def layer_of(kind, device, width=128):
    layer = kind.from_linear(torch.nn.Linear(width, 40, device=device, dtype=BF16))
    layer.activations = "fp8"
    return layer


def rounding(model):
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, QuantizedLinear))
    return [name for name, layer in layers if layer.activations == "fp8"]


def patched(family, device, format="nvfp4"):
    return ops.quantize(ops.patch(tiny(family, BF16, device)), format, activations="fp8")


def logits_and_quantizers(model, ids):
    with counted_ops() as counts:
        logits = model(ids).logits
    return logits, tuple(counts[name] / LAYERS for name in QUANTIZERS)


def unfused(model, ids):
    with pytest.MonkeyPatch.context() as patch, counted_ops() as counts:
        patch.setattr(fp4_linear.FP4Linear, "any_has_fp8_activations", False)
        logits = model(ids).logits
    assert counts["quantize_fp8"] == counts["w4a8_linear"]
    return logits


@pytest.mark.parametrize("kind", [NVFP4Linear, MXFP4Linear])
def test_the_layer_and_its_gradients(kind, device, least):
    layer, x = layer_of(kind, device), torch.randn(1, least, 128, device=device, dtype=BF16, requires_grad=True)
    rows = (t.to(device) for t in format_oracles.quantize_fp8(x.detach().cpu(), block="row"))
    args = *rows, layer.weight_packed, layer.weight_scale, getattr(layer, "weight_global_scale", None)
    expected = verify("w4a8_linear", (*args, layer.bias.detach()), dict(inverse_global_scale=kind is NVFP4Linear))
    assert_same_bits(y := layer(x), expected)
    assert_same_bits(layer(x.detach()), expected)
    y.backward(grad := torch.randn_like(y))
    assert relative_error(x.grad, grad.double() @ layer._decoded_weight(torch.float64)) < 5e-3
    assert relative_error(layer.bias.grad, grad.double().sum((0, 1))) < 5e-3


@pytest.mark.parametrize("fewer, width, dtype", [(1, 128, BF16), (0, 96, BF16), (0, 128, torch.float32)])
def test_it_computes_as_usual_where_fp8_is_not_faster(fewer, width, dtype, device, least):
    layer, x = layer_of(NVFP4Linear, device, width), torch.randn(least - fewer, width, device=device, dtype=dtype)
    y, layer.activations = layer(x), None
    assert_same_bits(y, layer(x))


def test_the_cpu_does_not_round():
    with counted_ops() as counts:
        layer_of(MXFP4Linear, "cpu")(torch.randn(512, 128, dtype=BF16))
    assert counts == {"mxfp4_linear": 1, "quantize_mxfp4": 1}


def test_autocast_sets_the_dtype(device, least):
    layer, x = layer_of(NVFP4Linear, device), torch.randn(least, 128, device=device, requires_grad=True)
    with torch.autocast(device, torch.float16):
        y = layer(x)
    assert_same_bits(y, layer(x.half()))
    assert torch.autograd.grad(y.sum(), x)[0].dtype is torch.float32


def test_quantize_marks_its_layers_but_not_the_head():
    model = ops.quantize(tiny("llama"), "nvfp4", skip=["down_proj"], head="nvfp4", activations="fp8")
    ops.quantize(model, "mxfp4")
    assert len(marked := rounding(model)) == 6 * LAYERS and isinstance(model.lm_head, NVFP4Linear)
    assert rounding(pickle.loads(pickle.dumps(model))) == marked
    assert len(rounding(ops.quantize(model, "mxfp4", skip=["layers.0"], activations="fp8"))) == 7 * LAYERS - 1


@pytest.mark.full
def test_the_file_is_the_same_and_load_takes_the_choice(tmp_path):
    for activations in (None, "fp8"):
        model = ops.quantize(tiny("llama"), "nvfp4", head="fp8", activations=activations)
        model.save_pretrained(tmp_path / str(activations))
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "None" / name).read_bytes() == (tmp_path / "fp8" / name).read_bytes()
    assert not rounding(ops.load(tmp_path / "fp8"))
    assert rounding(ops.load(tmp_path / "None", activations="fp8")) == rounding(model)


@pytest.mark.full
def test_what_is_refused(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    assert len(rounding(ops.load(tmp_path, quantize="mxfp4", activations="fp8"))) == 7 * LAYERS
    with pytest.raises(ValueError, match="is not quantized"):
        ops.load(tmp_path, activations="fp8")
    for refused in (
        lambda: ops.load(tmp_path, quantize="mxfp4", activations="int8"),
        lambda: ops.quantize(tiny("llama"), "nvfp4", activations="int8"),
        lambda: setattr(NVFP4Linear(16, 16), "activations", "int8"),
    ):
        with pytest.raises(ValueError, match="activations is 'int8'"):
            refused()


@pytest.mark.parametrize("family, format", [*((family, "nvfp4") for family in FAMILIES), ("llama", "mxfp4")])
def test_the_patch_quantizes_each_activation_once_where_it_is_made(family, format, device, ids):
    model = patched(family, device, format)
    logits, counts = logits_and_quantizers(model, ids)
    # Attention's output has no producer of ours, and GeGLU no fused form.
    assert counts == ((1, 1, 0, 2) if family == "gemma3" else (1, 1, 1, 1))
    assert_same_bits(logits, unfused(model, ids))
    with torch.inference_mode():
        assert_same_bits(model(ids).logits, logits)
    usual = ops.quantize(tiny(family, BF16, device), format)(ids).logits
    assert 0.01 < relative_error(logits, usual) < relative_error(usual, tiny(family, BF16, device)(ids).logits)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("input_layernorm", (0, 1, 1, 2)),
        ("self_attn", (0, 1, 1, 2)),
        ("self_attn.k_proj", (0, 1, 1, 4)),
        ("post_attention_layernorm", (1, 0, 1, 2)),
        ("mlp", (1, 0, 1, 2)),
        ("mlp.act_fn", (1, 1, 0, 2)),
        ("mlp.down_proj", (1, 1, 0, 2)),
    ],
)
def test_a_hook_sees_and_changes_16_bit_values(name, expected, device, ids):
    def hook(module, args, kwargs):
        x = args[0] if args else kwargs["hidden_states"]
        assert x.dtype is BF16
        x[..., :5] *= 2

    model = patched("llama", device)
    for layer in model.model.layers:
        layer.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
    logits, counts = logits_and_quantizers(model, ids)
    assert counts == expected
    assert_same_bits(logits, unfused(model, ids))


@pytest.mark.full
def test_a_layer_with_16_bit_activations_keeps_them(device, ids):
    model = patched("llama", device)
    for layer in model.model.layers:
        layer.self_attn.v_proj.activations = None
    logits, counts = logits_and_quantizers(model, ids)
    assert counts == (0, 1, 1, 3)
    assert_same_bits(logits, unfused(model, ids))


@pytest.mark.full
@pytest.mark.parametrize("is_stock", [True, False])
def test_replaced_code_gets_a_tensor(is_stock, device, ids, monkeypatch):
    model = patched("llama", device)
    cls = type(model.model.layers[0].mlp)
    monkeypatch.setattr(cls.__base__ if is_stock else cls, "forward", lambda mlp, x: x + mlp.down_proj(mlp.up_proj(x)))
    assert_same_bits(model(ids).logits, unfused(model, ids))


@pytest.mark.full
def test_adapters_read_16_bit_values_and_learn(device, ids):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(patched("llama", device), config)
    with torch.no_grad():
        logits, counts = logits_and_quantizers(model, ids)
        assert counts == (0, 1, 0, 5)
        assert_same_bits(logits, unfused(model, ids))
    model(ids).logits.square().sum().backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)


@pytest.mark.full
@pytest.mark.parametrize("name", ["input_layernorm", "post_attention_layernorm"])
def test_a_norm_that_learns_gets_its_gradient(name, device, ids):
    model = patched("llama", device)
    weight = model.model.layers[0].get_submodule(name).weight.requires_grad_()
    ours, expected = (torch.autograd.grad(y.square().sum(), weight) for y in (model(ids).logits, unfused(model, ids)))
    assert relative_error(*ours, *expected) < 0.02


@pytest.mark.full
def test_generate_takes_the_prompt_in_fp8(device, ids):
    model = patched("llama", device)
    first = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)[:, ids.shape[1]]
    logits = model(ids).logits[:, -1].float()
    assert (logits.amax(-1) - logits.gather(-1, first[:, None])[:, 0]).max() < 0.05 * logits.std()


@pytest.mark.full
@pytest.mark.parametrize("convert", [copy.copy, ops.patch])
def test_the_backend_quantizes_each_activation_once_where_it_is_made(convert, device, ids):
    torch._dynamo.reset()
    model = ops.quantize(convert(tiny("llama", BF16, device)), "nvfp4", activations="fp8")
    counts = ops.explain(model, ids)
    assert [counts[name] for name in (*QUANTIZERS, "w4a8_linear")] == [1, 2 * LAYERS - 1, LAYERS, LAYERS, 7 * LAYERS]
    compiled = torch.compile(model, backend=Rewriting(), fullgraph=True)
    assert relative_error(compiled(ids).logits, patched("llama", device)(ids).logits) < 0.03
    assert "w4a8_linear" not in ops.explain(model, ids[:1, :2])


@pytest.mark.full
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_a_compiled_mlp_takes_any_length_and_passes_gradients(format, device, least):
    torch._dynamo.reset()
    model = patched("llama", device, format).model.layers[0].mlp
    compiled = torch.compile(model, backend=Rewriting(), fullgraph=True, dynamic=True)
    for stance, length in (("default", least // 2 + 1), ("fail_on_recompile", least // 2 + 3)):
        x = torch.randn(2, length, 128, device=device, dtype=BF16, requires_grad=True)
        with torch.compiler.set_stance(stance):
            results = [run(x) for run in (compiled, model)]
        assert_same_bits(*results)
        assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results)) < 0.01


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_neox", "granite", "olmo2", "phi3", "qwen2_moe"])
def test_fusing_keeps_the_bits_of_other_families(family, ids):
    model = ops.quantize(ops.patch(tiny_family(family).to(BF16)), "mxfp4", activations="fp8")
    assert_same_bits(model(ids).logits, unfused(model, ids))


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu"])
def test_the_benchmark_checks_its_models(ids, monkeypatch):
    sizes = dict(vocab_size=96, hidden_size=128, intermediate_size=256, num_attention_heads=2)
    models = first_token.models_of(first_token.Setting(layers=2, device="cpu", sizes=sizes), ["nvfp4"])
    assert list(first_token.measure(models, ids, rounds=1)) == ["bf16", "nvfp4", "nvfp4 x fp8"]
    product = fp4_linear.w4a8_linear
    monkeypatch.setattr(fp4_linear, "w4a8_linear", lambda *args, **kwargs: 1.2 * product(*args, **kwargs))
    with pytest.raises(SystemExit, match="nvfp4 x fp8 are wrong"):
        first_token.measure(models, ids, rounds=1)


class Forwards:
    def describes(self, x, y):
        return self.a(x).view(x.shape[0], x.size(1)) + self.b(y) + self.c(x).to(x.dtype)

    def reuses_the_name(self, x):
        x = self.a(x) * self.b(x)
        return self.c(x) + x

    def reads_in_one_branch(self, x, y=None):
        return self.a(x) + (x if y is None else y)

    def may_reuse_the_name(self, x):
        if self.training:
            x = self.a(x)
        return self.b(x)

    def keeps_it(self, x):
        self.kept = x
        return self.a(x)

    def passes_more(self, x):
        return self.a(x, 1)

    def calls_another_object(self, x, other):
        return other.a(x)

    def passes_its_variables(self, x):
        return self.a(x), self.b(**locals())


def test_which_children_alone_read_an_argument():
    found = {name: children_given(each.__code__, 0) for name, each in vars(Forwards).items() if callable(each)}
    assert {name: sorted(each) for name, each in found.items() if each} == {
        "describes": ["a", "c"],
        "reuses_the_name": ["a", "b"],
    }
    assert children_given(Forwards.describes.__code__, "y") == ("b",)
    assert children_given(Forwards.describes.__code__, "z") == ()
