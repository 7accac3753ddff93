"""What the loop does not know gets the stock loop's result, and one line in the log."""

import copy
import functools

import pytest
import torch
from looping import as_cache, fast, loop_everywhere, pair, peaked, prompt, steps_taken  # noqa: F401
from tiny_models import transformers

from torch_blockops import patch
from torch_blockops.generation import entry, plan

LLAMA = transformers.models.llama.modeling_llama
IDS = prompt(batch=2)["input_ids"]


def processors(*each):
    return {"logits_processor": transformers.LogitsProcessorList(each)}


class Reversed(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.flip(-1)


OPTIONS = {
    "num_beams": {"num_beams": 2},
    "assisted": {"prompt_lookup_num_tokens": 2, **prompt()},
    "Reversed": processors(Reversed()),
    "NoRepeatNGram": {"no_repeat_ngram_size": 1},
    "Typical": {"do_sample": True, "typical_p": 0.3},
    "TopK": {"do_sample": True, "top_k": 0, **processors(transformers.TopKLogitsWarper(3, filter_value=0.0))},
    "Temperature": {"do_sample": True, "temperature": 0.2, **processors(transformers.TopPLogitsWarper(0.3))},
    "output_scores": {"output_scores": True, "return_dict_in_generate": True},
    "output_logits": {"output_logits": True, "return_dict_in_generate": True},
    "output_hidden_states": {"output_hidden_states": True, "return_dict_in_generate": True},
    "use_cache": {"use_cache": False},
    "StaticCache": {"cache_implementation": "static", "disable_compile": True},
    "not on the left": {"attention_mask": (IDS % 3 > 0).long().index_fill(1, torch.tensor(11), 1)},
    "position_ids": {"position_ids": 100 * torch.arange(12)[None]},
}


def assert_stock(ours, stock, reason, caplog, **options):
    before, results = steps_taken(), []
    for model in (stock, ours, ours):
        torch.manual_seed(0)
        results.append(model.generate(**prompt(batch=2) | {"max_new_tokens": 5} | options))
    expected, actual = (each if isinstance(each, torch.Tensor) else each.sequences for each in results[:2])
    assert torch.equal(actual, expected) and steps_taken() == before
    assert isinstance(results[0], torch.Tensor) or list(results[0]) == list(results[1])
    (message,) = [each.getMessage() for each in caplog.records if each.name == "torch_blockops.generation"]
    assert reason in message


@pytest.mark.parametrize("reason", OPTIONS)
def test_an_option(reason, caplog):
    assert_stock(*pair(), reason, caplog, **OPTIONS[reason])


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Marked(torch.Tensor):
    pass


def down(model):
    return model.model.layers[0].mlp.down_proj


def drop_out(model):
    model.train().model.layers[0].self_attn.attention_dropout = 0.5


def prepare_otherwise(model):
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = functools.wraps(prepare)(lambda ids, **more: prepare(ids // 2, **more))


CHANGES = {
    "hook": lambda model: down(model).register_forward_hook(lambda module, args, y: -y),
    "LlamaForCausalLM has a hook": lambda model: model.register_forward_pre_hook(lambda module, args: None),
    "Doubling": lambda model: setattr(down(model), "__class__", Doubling),
    "Marked": lambda model: down(model).register_buffer("extra", torch.ones(1).as_subclass(Marked)),
    "forward of its own": lambda model: setattr(down(model), "forward", lambda x: x[..., :128]),
    "offloaded": lambda model: pytest.importorskip("accelerate").cpu_offload(model.model.layers, torch.device("cpu")),
    "dropout": drop_out,
    "prepare_inputs_for_generation": prepare_otherwise,
    "different windows": lambda model: setattr(model.config, "sliding_window", 20),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_model(reason, caplog):
    models = pair()
    for model in models:
        CHANGES[reason](model)
    assert_stock(*models, reason, caplog)


MASK_CHANGES = {
    "window": lambda model: setattr(model.config, "sliding_window", 4),
    "kinds": lambda model: setattr(model.config, "layer_types", ["full_attention"] * 2),
    "layer": lambda model: setattr(model.model.layers[1].self_attn, "sliding_window", 3),
}


@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
@pytest.mark.parametrize("change", MASK_CHANGES)
def test_a_window_changed_after_loading(family, change, caplog):
    tokens = []
    for model in pair(family):
        MASK_CHANGES[change](model)
        tokens.append(model.generate(**prompt(), **as_cache(transformers.DynamicCache(), model), max_new_tokens=24))
    assert torch.equal(*tokens) and "different windows" in caplog.text


def test_attention_made_bidirectional_after_loading(caplog):
    models = pair("gemma3")
    for model in models:
        model.config.use_bidirectional_attention = True
    assert_stock(*models, "not causal", caplog)


def test_a_hook_on_all_modules(caplog):
    hook = torch.nn.modules.module.register_module_forward_hook
    with hook(lambda module, args, y: -y if type(module).__name__.endswith(("RMSNorm", "Activation")) else y):
        assert_stock(*pair(), "all modules", caplog)


def test_autocast(caplog):
    ours, _ = pair()
    with torch.autocast("cpu"):
        assert_stock(ours, patch(copy.deepcopy(ours), generate=False), "autocast", caplog)


def test_rope_that_changes_with_the_length(caplog):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    assert_stock(*pair(rope_parameters=rope), "'dynamic'", caplog)


def test_a_registered_attention(caplog, monkeypatch):
    def attend(module, q, k, v, mask, **options):
        return LLAMA.eager_attention_forward(module, -q, k, v, None, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attend)
    assert_stock(*pair(), "'sdpa'", caplog)


@pytest.mark.parametrize(
    ("owner", "name", "reason"),
    [
        (LLAMA, "apply_rotary_pos_emb", "apply_rotary_pos_emb"),
        (LLAMA, "rotate_half", "LlamaAttention"),
        (LLAMA, "create_causal_mask", "create_causal_mask"),
        (LLAMA.LlamaRMSNorm, "forward", "LlamaRMSNorm.forward"),
        (LLAMA.LlamaRotaryEmbedding, "forward", "LlamaRotaryEmbedding.forward"),
        (torch.nn.Linear, "forward", "Linear.forward"),
        (transformers.GenerationMixin, "_sample", "_sample"),
    ],
)
def test_replaced_code(owner, name, reason, caplog, monkeypatch):
    models, original = pair(), getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs)))
    assert_stock(*models, reason, caplog)


def test_prompt_tuning(caplog):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ours, stock = (peft.get_peft_model(model, copy.copy(config)) for model in pair())
    ours.load_state_dict(stock.state_dict())
    assert_stock(ours, stock, "prepare_inputs_for_generation", caplog)


def test_an_old_transformers(caplog, monkeypatch):
    monkeypatch.setattr(plan.transformers, "__version__", "5.3.0.dev0")
    assert_stock(*pair(), "older than 5.17", caplog)


def test_a_cpu_keeps_the_stock_loop_in_silence(caplog, monkeypatch):
    monkeypatch.setattr(entry, "EVERYWHERE", False)
    before, model = steps_taken(), patch(peaked())
    model.generate(**prompt(), max_new_tokens=3)
    model.generate(**prompt(), max_new_tokens=3, num_beams=2)
    assert steps_taken() == before and not caplog.text


def test_asking_once_for_hidden_states_does_not_cost_the_loop():
    ours, _ = pair()
    ours(**prompt(), output_hidden_states=True)
    fast(ours, **prompt(), max_new_tokens=3)
