import copy

import pytest
import torch
from stored_models import decoded_layer, names_of, same_bytes, tensors_in, with_weights
from tiny_models import LAYERS, relative_error, tiny, token_ids

import torch_blockops as ops
from torch_blockops.nn import FP8Linear, NVFP4Linear
from torch_blockops.quantization.formats import FORMATS

peft = pytest.importorskip("peft")

IDS = token_ids("cpu")
TARGETS = ["q_proj", "up_proj"]


def lora(**options):
    return peft.LoraConfig(r=16, target_modules=TARGETS, init_lora_weights=False, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_lora_stays_as_it_was_over_quantized_layers(format, tmp_path):
    model = peft.get_peft_model(tiny("llama"), lora()).eval()
    model.save_pretrained(tmp_path / "before")
    stock = copy.deepcopy(model)
    ops.quantize(model, format).save_pretrained(tmp_path / "after")
    before, after = tensors_in(tmp_path / "before"), tensors_in(tmp_path / "after")
    assert len(before) == 4 * LAYERS and before.keys() == after.keys()
    assert all(same_bytes(before[key], after[key]) for key in before)
    names = names_of(model, FORMATS[format].layer)
    assert len(names) == 7 * LAYERS
    with model.disable_adapter():
        assert torch.equal(model(IDS).logits, ops.quantize(tiny("llama"), format)(IDS).logits)
    if format == "nvfp4":
        expected = with_weights(stock, {name: decoded_layer(model.get_submodule(name)) for name in names})
        assert relative_error(model(IDS).logits, expected(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(lambda: lora(use_dora=True), id="dora"),
        pytest.param(lambda: peft.IA3Config(target_modules=TARGETS, feedforward_modules=[]), id="ia3"),
        pytest.param(lambda: peft.LoHaConfig(target_modules=TARGETS, init_weights=False), id="loha"),
    ],
)
def test_other_adapters_keep_their_layers(settings):
    model, x = peft.get_peft_model(tiny("llama"), settings()).eval(), torch.randn(3, 128)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    expected = layer(x)
    assert len(names_of(ops.quantize(model, "fp8"), FP8Linear)) == 5 * LAYERS
    assert torch.equal(layer(x), expected)


def test_a_module_that_is_trained_whole_stays():
    model = ops.quantize(peft.get_peft_model(tiny("llama"), lora(modules_to_save=["down_proj"])), "nvfp4")
    assert not [name for name in names_of(model, NVFP4Linear) if "down_proj" in name]


def test_the_base_is_saved_only_without_its_adapters(tmp_path):
    model = ops.quantize(peft.get_peft_model(tiny("llama"), lora()), "nvfp4")
    with pytest.raises(ValueError, match=r"adapters wrap .*q_proj"):
        model.get_base_model().save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    model.unload().save_pretrained(tmp_path / "out")
    assert torch.equal(ops.load(tmp_path / "out")(IDS).logits, ops.quantize(tiny("llama"), "nvfp4")(IDS).logits)


def test_a_wrapper_that_the_user_registers_is_still_used(monkeypatch):
    class Own(peft.tuners.lora.Linear):
        pass

    # By these PEFT finds an adapter's device and dtype.
    monkeypatch.setattr(NVFP4Linear, "qweight", property(lambda self: next(self.buffers())), raising=False)
    monkeypatch.setattr(NVFP4Linear, "compute_dtype", torch.float32, raising=False)
    (settings := lora())._register_custom_module({NVFP4Linear: Own})
    model = peft.get_peft_model(ops.quantize(tiny("llama"), "nvfp4"), settings)
    assert len(names_of(model, Own)) == 2 * LAYERS
    model(IDS, labels=IDS).loss.backward()
    assert all(each.grad.any() for each in model.parameters() if each.requires_grad)
