import pytest
import torch
from stored_models import names_of, same_bytes, stock
from tiny_models import LAYERS, relative_error, tiny
from tuning import IDS, adapted, decoded, lora, quantized

import torch_blockops as ops
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.formats import FORMATS

peft = pytest.importorskip("peft")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("adapters_first", [False, True])
def test_merging_gives_the_decoded_model_with_the_update(format, adapters_first, tmp_path):
    dtype = torch.bfloat16
    expected = adapted(decoded(quantized(format, dtype=dtype), tiny("qwen2", dtype)), lora()).merge_and_unload()
    if adapters_first:
        model = ops.quantize(adapted(tiny("qwen2", dtype), lora()), format)
    else:
        model = adapted(quantized(format, dtype=dtype), lora())
    model.merge_and_unload().save_pretrained(tmp_path)
    reloaded = stock(tmp_path)
    assert not hasattr(reloaded.config, "quantization_config")
    torch.testing.assert_close(reloaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_joined_siblings_are_decoded_too_and_share_a_new_scale(tmp_path):
    model = adapted(quantized(), lora(["q_proj", "down_proj"]))
    logits, merged = model(IDS).logits, model.merge_and_unload()
    assert {name.rpartition(".")[2] for name in names_of(merged, QuantizedLinear)} == {"o_proj", "gate_proj", "up_proj"}
    assert relative_error(merged(IDS).logits, logits) < 1e-5
    attention = ops.quantize(merged, "nvfp4").model.layers[0].self_attn
    assert attention.q_proj.weight_global_scale == attention.k_proj.weight_global_scale
    merged.save_pretrained(tmp_path)
    assert torch.equal(ops.load(tmp_path)(IDS).logits, merged(IDS).logits)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_unmerging_brings_the_codes_back(format):
    model = adapted(quantized(format), lora())
    before, logits = {key: each.clone() for key, each in model.state_dict().items()}, model(IDS).logits
    model.merge_adapter()
    assert not names_of(model, QuantizedLinear)
    assert relative_error(model(IDS).logits, logits) < (0.15 if format == "fp8" else 1e-5)
    model.unmerge_adapter()
    after = model.state_dict()
    assert after.keys() == before.keys() and all(same_bytes(before[key], after[key]) for key in before)


def test_only_the_named_adapter_is_merged():
    model = adapted(quantized(), lora(["o_proj"]))
    model.add_adapter("other", lora(["down_proj"]))
    left = names_of(model.merge_and_unload(adapter_names=["other"]), QuantizedLinear)
    assert len(left) == 6 * LAYERS and not any("down_proj" in name for name in left)


def test_a_mixed_model_merges():
    def merged(base):
        torch.manual_seed(2)
        return peft.get_peft_model(base, lora(), mixed=True).merge_and_unload().state_dict()

    torch.testing.assert_close(merged(quantized()), merged(decoded(quantized(), tiny("qwen2"))), rtol=0, atol=0)


def test_a_merge_that_fails_leaves_the_codes():
    model = adapted(quantized(), lora(["o_proj"]))
    wrapper = model.get_base_model().model.layers[0].self_attn.o_proj
    with pytest.raises(ValueError, match="only by its model's merge_and_unload"):
        wrapper.merge()
    with wrapper.base_layer.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="o_proj has hooks"):
        model.merge_and_unload()
    wrapper.lora_B["default"].weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaNs detected"):
        model.merge_adapter(safe_merge=True)
    assert len(names_of(model, QuantizedLinear)) == 7 * LAYERS
