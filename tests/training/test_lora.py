import copy
import json
import pickle
import subprocess
import sys
import types
import warnings

import pytest
import torch
from stored_models import names_of, save_tiny
from tiny_models import LAYERS, relative_error, tiny, token_ids, transformers
from tuning import (
    IDS,
    adapted,
    decoded,
    gradients,
    learning,
    lora,
    quantized,
    saved_by_autograd,
    trained,
    trainer_settings,
)

import torch_blockops as ops
from torch_blockops.nn.quantized_linear import QuantizedLinear
from torch_blockops.quantization.formats import FORMATS

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore:blockops.*(servers such as|under half)")
every_format = pytest.mark.parametrize("format", FORMATS)


def allowed_error(format):
    """FP8 layers round their inputs too, which the decoded twin does not."""
    return 0.15 if "fp8" in format else 2e-5


@every_format
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]], ids=["all", "named"])
def test_gradients_are_those_of_the_decoded_model(format, targets, device):
    base, ids = quantized(format, device=device), IDS.to(device)
    exact = adapted(decoded(base, tiny("qwen2", device=device)), lora(targets)).double()
    model = adapted(base, lora(targets))
    assert learning(model).keys() == learning(exact).keys()
    assert len(names_of(model, QuantizedLinear)) == 7 * LAYERS
    for ours, expected in zip(gradients(model, ids), gradients(exact, ids), strict=True):
        assert relative_error(ours, expected) < allowed_error(format)


@every_format
def test_no_decoded_weight_is_kept_for_the_backward_pass(format):
    model = adapted(quantized(format), lora())
    saved = saved_by_autograd(lambda: model(IDS, labels=IDS))
    shapes = {(each.out_features, each.in_features) for each in model.modules() if isinstance(each, QuantizedLinear)}
    matrices = [each for each in saved if each.shape in shapes or each.shape[::-1] in shapes]
    # The 32 tokens are fewer than any weight's rows.
    assert saved and all(each.itemsize == 1 for each in matrices)


def by_peft(base, folder, **options):
    return peft.PeftModel.from_pretrained(base, folder, **options)


def by_transformers(base, folder):
    base.load_adapter(str(folder))
    return base


def as_a_second_adapter(base, folder):
    model = adapted(base, lora(["k_proj"]))
    model.load_adapter(str(folder), "second")
    model.set_adapter("second")
    return model


def without_memory(base, folder):
    return by_peft(base, folder, low_cpu_mem_usage=True)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("load", [by_peft, by_transformers, as_a_second_adapter, without_memory])
def test_a_saved_adapter_loads(format, load, tmp_path):
    quantized(format).save_pretrained(tmp_path / "base")
    model = adapted(ops.load(tmp_path / "base"), lora())
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(load(ops.load(tmp_path / "base"), tmp_path / "adapter")(IDS).logits, model(IDS).logits)


@every_format
def test_the_files_are_those_of_the_16_bit_model(format, tmp_path):
    def files_of(base, folder):
        adapted(base, lora()).save_pretrained(folder)
        settings = json.loads((folder / "adapter_config.json").read_text())
        settings["target_modules"].sort()
        return settings, (folder / "adapter_model.safetensors").read_bytes()

    ours = files_of(quantized(format, dtype=torch.bfloat16), tmp_path / "ours")
    assert ours == files_of(tiny("qwen2", torch.bfloat16), tmp_path / "stock")


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]], ids=["all", "head"])
def test_an_adapter_never_carries_the_codes_of_the_head(targets, tmp_path):
    base = ops.quantize(tiny("qwen2"), "nvfp4", head="fp8")
    exact = decoded(base, tiny("qwen2"))
    expected = adapted(copy.deepcopy(exact), lora(targets))(IDS).logits
    model = adapted(base, lora(targets))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(tmp_path, save_embedding_layers=True)
    # PEFT itself leaves out a head that is a target and no `Linear`.
    assert targets != "all-linear" or any("without a copy" in str(each.message) for each in caught)
    assert torch.equal(by_peft(exact, tmp_path)(IDS).logits, expected)


def test_an_fp8_head_warns_where_trl_may_read_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", types.ModuleType("trl"))
    with pytest.warns(UserWarning, match="lm_head is in FP8"):
        adapted(ops.quantize(tiny("qwen2"), "nvfp4", head="fp8"), lora())


def test_adapters_take_the_models_dtype_if_asked():
    model = peft.get_peft_model(quantized("fp8", dtype=torch.bfloat16), lora(), autocast_adapter_dtype=False)
    assert {each.dtype for each in learning(model).values()} == {torch.bfloat16}


def test_dense_layers_are_found_beside_experts():
    """PEFT takes a `gate_proj` that is no `Linear` for the stacked experts'."""
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32, "mlp_only_layers": [0]}
    settings = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2} | sizes
    stock = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**settings))
    targets = ["q_proj", "layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"]
    ours = adapted(ops.quantize(copy.deepcopy(stock), "nvfp4"), lora(targets))
    assert learning(ours).keys() == learning(adapted(stock, lora(targets))).keys()


def test_replicated_layers_share_their_codes_and_biases():
    base, stock = ops.quantize(tiny("llama", attention_bias=True), "nvfp4"), tiny("llama", attention_bias=True)
    exact, model = (
        adapted(each, lora(["q_proj"], layer_replication=[(0, 2), (1, 2)], bias="all"))
        for each in (decoded(base, stock), base)
    )
    assert learning(model).keys() == learning(exact).keys()
    assert max(map(relative_error, *(gradients(each, use_cache=False) for each in (model, exact)))) < 2e-5
    first, second = (layer.mlp.up_proj for layer in base.model.layers[1:])
    assert first is not second
    assert [each.data_ptr() for each in first.buffers()] == [each.data_ptr() for each in second.buffers()]


def test_copies_pickles_and_compiled_models():
    model = adapted(quantized(), lora())
    expected = gradients(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert all(map(torch.equal, gradients(other), expected))
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(IDS, labels=IDS).loss, expected[0])


REFUSED = {
    "use_dora": lambda: lora(use_dora=True),
    "'pissa'": lambda: lora(init_lora_weights="pissa"),
    "'olora'": lambda: lora(None, init_lora_weights="olora"),
    "alora_invocation_tokens": lambda: lora(alora_invocation_tokens=[3]),
    "IA3Config": lambda: peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
    "LoHaConfig": lambda: peft.LoHaConfig(target_modules="all-linear"),
    "AdaLoraConfig": lambda: peft.AdaLoraConfig(target_modules=["v_proj"], total_step=9),
    "modules_to_save": lambda: lora(["q_proj"], modules_to_save=["mlp"]),
    "target_parameters": lambda: lora(["q_proj"], target_parameters=["v_proj.weight"]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_needs_the_weight_is_refused_and_changes_nothing(cause):
    # The first layer is plain, and PiSSA would change it before it met a quantized one.
    model = ops.quantize(tiny("llama"), "fp8", skip=["layers.0"]).requires_grad_()
    modules, logits = dict(model.named_modules()), model(IDS).logits
    with pytest.raises(ValueError, match=rf"{cause} needs the weight of model\.layers\.1\..* is quantized"):
        peft.get_peft_model(model, REFUSED[cause]())
    assert dict(model.named_modules()) == modules and torch.equal(model(IDS).logits, logits)
    assert all(each.requires_grad for each in model.parameters())


def test_a_refused_second_adapter_leaves_the_first():
    model = adapted(quantized(), lora(["q_proj"]))
    expected = gradients(model)
    with pytest.raises(ValueError, match="use_dora needs"):
        model.add_adapter("second", lora(["q_proj"], use_dora=True))
    assert list(model.peft_config) == ["default"] and all(map(torch.equal, gradients(model), expected))


@pytest.mark.parametrize("cause", ["use_dora", "'pissa'", "modules_to_save"])
def test_a_merged_model_refuses_the_same(cause):
    model = adapted(quantized("fp8"), lora())
    logits = model(IDS).logits
    model.merge_adapter()
    with pytest.raises(ValueError, match=f"{cause} needs the weight"), pytest.warns(UserWarning, match="unmerged"):
        model.add_adapter("second", REFUSED[cause]())
    assert list(model.peft_config) == ["default"] and torch.equal(model(IDS).logits, logits)


def test_other_methods_work_on_the_layers_that_are_not_quantized():
    base = ops.quantize(tiny("llama"), "nvfp4", skip=["o_proj"])
    exact = decoded(base, tiny("llama"))
    models = [adapted(each, lora(["o_proj"], use_dora=True, modules_to_save=["lm_head"])) for each in (base, exact)]
    assert relative_error(gradients(models[0])[1], gradients(models[1])[1]) < 2e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_with_checkpointing_and_accumulation(reentrant, tmp_path):
    base = quantized()
    expected = trained(adapted(decoded(base, tiny("qwen2")), lora()), tmp_path)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    options["gradient_checkpointing_kwargs"] = {"use_reentrant": reentrant}
    losses = trained(adapted(ops.patch(base), lora()), tmp_path, **options)
    assert losses == pytest.approx(expected, abs=1e-4) and losses[-1] < losses[0] - 0.05


@pytest.mark.full
@pytest.mark.parametrize("format", FORMATS)
def test_trl(format, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny(tmp_path / "stock"), eos_token="w2")
    table = datasets.table.InMemoryTable.from_pydict({"input_ids": token_ids("cpu", batch=4).tolist()})
    rows = datasets.Dataset(table, fingerprint="rows")

    def losses(base, **options):
        settings = trl.SFTConfig(**trainer_settings(tmp_path, bf16=False, **options))
        torch.manual_seed(2)
        trainer = trl.SFTTrainer(base, settings, train_dataset=rows, processing_class=tokenizer, peft_config=lora())
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    base = quantized(format)
    expected = losses(decoded(base, tiny("qwen2")))
    ours = losses(ops.patch(base), per_device_train_batch_size=2, gradient_accumulation_steps=2)
    assert ours == pytest.approx(expected, abs=0.03 if "fp8" in format else 1e-4) and ours[-1] < ours[0] - 0.05


@pytest.mark.full
@pytest.mark.parametrize("imports", ["torch_blockops, peft", "peft, torch_blockops"])
def test_either_order_of_imports(imports):
    script = f"""import torch, {imports}
model = torch.nn.Sequential(torch_blockops.nn.NVFP4Linear(16, 16))
print(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))(torch.ones(16)).requires_grad)"""
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True).stdout == "True\n"
