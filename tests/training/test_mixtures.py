import copy

import pytest
from stored_models import decoded_parameters, with_parameters
from tiny_families import tiny_family
from tiny_models import relative_error
from tuning import IDS, adapted, learning, lora

import torch_blockops as ops

peft = pytest.importorskip("peft")


def pair(family):
    original = tiny_family(family)
    model = ops.quantize(copy.deepcopy(original), "nvfp4")
    return model, with_parameters(original, decoded_parameters(model, original))


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("targets", [["q_proj", "gate_proj", "up_proj", "down_proj"], "all-linear"], ids=str)
def test_adapters_train_through_frozen_experts_and_load_again(family, targets, tmp_path):
    model, exact = pair(family)
    base, ours = copy.deepcopy(model), adapted(model, lora(targets, init_lora_weights=True))
    for parameter in learning(ours).values():
        parameter.data.normal_(std=0.05)
    assert any("shared_expert.up_proj" in name for name in learning(ours)) == (family == "qwen2_moe")
    ours.save_pretrained(tmp_path)
    assert relative_error(peft.PeftModel.from_pretrained(base, tmp_path)(IDS).logits, ours(IDS).logits) < 1e-6
    # There PEFT may also wrap the experts, with an update of zero.
    theirs = peft.PeftModel.from_pretrained(exact, tmp_path, is_trainable=True).eval()
    assert relative_error(theirs(IDS).logits, ours(IDS).logits) < 1e-5
    for each in (ours, theirs):
        each(IDS, labels=IDS).loss.backward()
    assert max(relative_error(each.grad, learning(theirs)[name].grad) for name, each in learning(ours).items()) < 1e-4


@pytest.mark.parametrize("is_trainable", [False, True])
def test_an_adapter_with_weights_for_the_experts_is_refused(is_trainable, tmp_path):
    model, exact = pair("qwen3_moe")
    adapted(exact, lora(["q_proj"], target_parameters=["experts.down_proj"])).save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=r"experts.*quantized"):
        peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=is_trainable)


def test_a_new_adapter_leaves_the_experts_with_a_warning():
    with pytest.warns(UserWarning, match=r"get no adapter: model\.layers\.0\.mlp\.experts\.down_proj"):
        adapted(pair("qwen3_moe")[0], lora(["q_proj"], target_parameters=["experts.down_proj"]))
