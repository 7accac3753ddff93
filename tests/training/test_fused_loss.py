import copy
import inspect
import pickle

import pytest
import torch
from stored_models import multimodal_gemma
from tiny_models import FAMILIES, VOCABULARY, relative_error, tiny, transformers
from tuning import IDS, adapted, decoded, gradients, lora, quantized, trained, trainer_settings

import torch_blockops as ops
from torch_blockops.generation import entry, refusal
from torch_blockops.nn import NVFP4Linear

LABELS = IDS.where(torch.arange(IDS.shape[1]) % 5 > 1, -100)
pytestmark = pytest.mark.filterwarnings("error:blockops.patch")


def fused(model, **options):
    return ops.patch(model, fused_loss=True, **options)


def assert_same_gradients(ours, stock, ids=IDS, **inputs):
    inputs = {"labels": LABELS.to(ids.device)} | inputs
    assert max(map(relative_error, gradients(ours, ids, **inputs), gradients(stock, ids, **inputs))) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
def test_the_loss_and_the_gradients_are_the_stock_ones(family, tied, device):
    stock, ids = tiny(family, device=device, tie_word_embeddings=tied, final_logit_softcapping=0.5), IDS.to(device)
    ours = fused(copy.deepcopy(stock))
    assert_same_gradients(ours, stock, ids)
    assert ours(ids, labels=ids).logits is None
    assert relative_error(ours(ids).logits, stock(ids).logits) < 1e-5


@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": LABELS.flip(1)},
        {"labels": IDS.clamp(min=40), "ignore_index": 40},
        {"labels": IDS[:, -4:], "logits_to_keep": 4},
    ],
    ids=lambda inputs: list(inputs)[-1],
)
def test_the_stock_options(inputs):
    assert_same_gradients(fused(tiny("llama")), tiny("llama"), **inputs)


def test_every_label_ignored():
    ours, stock = (gradients(each, labels=IDS * 0 - 100) for each in (fused(tiny("llama")), tiny("llama")))
    torch.testing.assert_close(ours, stock, equal_nan=True, rtol=0, atol=0)


def test_the_output_lacks_only_the_logits():
    ours, stock, options = fused(tiny("llama")), tiny("llama"), {"labels": IDS, "output_hidden_states": True}
    assert list(ours(IDS, **options)) == [key for key in stock(IDS, **options) if key != "logits"]
    as_tuple = ours(IDS, None, None, None, None, IDS, False, return_dict=False)
    torch.testing.assert_close(as_tuple, (stock(IDS, labels=IDS).loss,))
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)


def test_gemma_with_a_vision_tower():
    stock = multimodal_gemma()
    if "loss_function" not in inspect.getsource(type(stock).forward):
        pytest.skip("this release of transformers computes the loss in the forward itself")
    output = fused(copy.deepcopy(stock))(IDS, labels=LABELS)
    assert output.logits is None and relative_error(output.loss, stock(IDS, labels=LABELS).loss) < 1e-6


def test_lora_over_a_quantized_model_and_head():
    base = quantized()
    base.lm_head = NVFP4Linear.from_linear(base.lm_head)
    exact, ours = adapted(decoded(base, tiny("qwen2")), lora()), adapted(fused(base), lora())
    assert_same_gradients(ours, exact)
    assert ours(IDS, labels=IDS).logits is None


def test_trainer_with_checkpointing_and_accumulation(tmp_path):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    expected = trained(tiny("llama"), tmp_path)
    assert trained(fused(tiny("llama")), tmp_path, **options) == pytest.approx(expected, abs=1e-4)


def test_trainer_evaluates(tmp_path):
    settings = transformers.TrainingArguments(**trainer_settings(tmp_path))
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    loss = transformers.Trainer(fused(tiny("llama")), settings).evaluate(rows)["eval_loss"]
    assert loss == pytest.approx(tiny("llama")(IDS, labels=IDS).loss.item())


@pytest.mark.parametrize("generate", [False, True])
def test_copies_pickles_and_patching_again(generate):
    model = fused(fused(tiny("llama")), generate=generate)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other) is type(model) and all(map(torch.equal, gradients(other), gradients(model)))
    assert type(ops.patch(model, generate=False)) is transformers.LlamaForCausalLM


def test_generate_keeps_our_loop_and_quantize_still_works(monkeypatch):
    monkeypatch.setattr(entry, "EVERYWHERE", True)
    monkeypatch.setattr(refusal, "report", pytest.fail)
    ours, stock = (ops.quantize(each, "nvfp4") for each in (fused(tiny("llama")), tiny("llama")))
    assert torch.equal(ours.generate(IDS, max_new_tokens=3), stock.generate(IDS, max_new_tokens=3))


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma3", marks=pytest.mark.full)])
def test_compiled(family):
    torch._dynamo.reset()
    stock = tiny(family, num_hidden_layers=2, final_logit_softcapping=0.5)
    compiled = torch.compile(fused(copy.deepcopy(stock)), backend="aot_eager", fullgraph=True)
    assert_same_gradients(compiled, stock, use_cache=False)
    assert compiled(IDS, labels=LABELS, use_cache=False).logits is None


def test_a_model_that_accelerate_has_placed():
    hooks, model = pytest.importorskip("accelerate.hooks"), tiny("llama")
    for module in (model, model.lm_head):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    assert_same_gradients(fused(model), tiny("llama"))
    assert model(IDS, labels=IDS).logits is None


def with_a_hook(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    return model


def with_another_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


def with_an_adapter(model):
    return adapted(model, lora(["lm_head"]))


def with_a_weight_of_torchao(model):
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(model, ao.Int8WeightOnlyConfig(), lambda _, name: name == "lm_head")
    return model


@pytest.mark.parametrize("change", [with_a_hook, with_another_loss, with_an_adapter, with_a_weight_of_torchao])
def test_a_changed_head_or_loss_still_runs(change):
    with pytest.warns(UserWarning, match="computed from whole logits, since"):
        assert_same_gradients(change(fused(tiny("llama"))), change(tiny("llama")))


def with_forward(after_head):
    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = after_head(self.lm_head(self.model(input_ids)[0]))
            self.calls = getattr(self, "calls", 0) + 1
            return transformers.modeling_outputs.CausalLMOutput(self.loss_function(logits, labels, VOCABULARY), logits)

    model = tiny("llama")
    model.__class__ = Own
    return model


def test_a_forward_that_scales_its_logits():
    ours, stock = (with_forward(lambda logits: 3 * (logits.float() / 0.4).tanh() * 2) for _ in range(2))
    assert_same_gradients(fused(ours), stock)
    assert ours.calls == 1


@pytest.mark.parametrize(
    "use", [lambda z: z + 1, lambda z: z.clamp(max=1), torch.sin, lambda z: z[:, :], lambda z: z * torch.ones(96)]
)
def test_another_use_of_the_logits_is_refused(use):
    with pytest.raises((NotImplementedError, AttributeError), match="fused_loss=True"):
        fused(with_forward(use))(IDS, labels=IDS)


def test_a_model_without_a_head_is_refused_and_unchanged():
    model = tiny("llama").model
    with pytest.raises(ValueError, match="holds no model whose forward calls its lm_head"):
        fused(model)
    assert type(model.norm).__module__.startswith("transformers")
