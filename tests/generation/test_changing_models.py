"""A model between two calls: changed, copied, shared by threads, interrupted and dropped."""

import copy
import gc
import itertools
import pickle
import threading
import types
import weakref

import pytest
import torch
from looping import (
    Recorder,
    assert_same_tokens,
    fast,
    last_program,
    loop_everywhere,  # noqa: F401
    on_our_loop,
    pair,
    peaked,
    prompt,
    steps_taken,
)
from tiny_models import LAYERS, counted_ops, transformers
from torch.utils._python_dispatch import TorchDispatchMode

from torch_blockops import patch, quantize
from torch_blockops.generation import step, workspace
from torch_blockops.nn import FP8Linear, MXFP4Linear, NVFP4Linear


def options(device, **more):
    return prompt(device, 2) | {"max_new_tokens": 8} | more


def last_layer(model):
    return model.model.layers[-1]


def swap_module(model):
    mlp = last_layer(model).mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj


def transpose_weight(model):
    weight = last_layer(model).self_attn.o_proj.weight
    weight.data = weight.data.T


def replace_data(model):
    model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)


# A graph would miss each of these.
REBINDINGS = {
    "data": replace_data,
    "strides": transpose_weight,
    "module": swap_module,
    "activation": lambda model: setattr(last_layer(model).mlp, "act_fn", torch.nn.Tanh()),
    "scale": lambda model: setattr(last_layer(model).self_attn, "scaling", 0.001),
    "eps": lambda model: setattr(last_layer(model).input_layernorm, "variance_epsilon", 100.0),
    "assign": lambda model: model.load_state_dict({k: -v.flip(0) for k, v in model.state_dict().items()}, assign=True),
}
IN_PLACE = {
    "weight": lambda model: last_layer(model).mlp.down_proj.weight.data.neg_(),
    "frequencies": lambda model: model.model.rotary_emb.inv_freq.data.mul_(0.3),
}


@pytest.mark.parametrize("change", [*REBINDINGS, *IN_PLACE])
def test_a_change_never_meets_a_stale_graph(change, device):
    models = pair("llama", device)
    before = assert_same_tokens(*models, **options(device))
    for model in models:
        (REBINDINGS | IN_PLACE)[change](model)
    assert not torch.equal(assert_same_tokens(*models, **options(device)), before)


@pytest.mark.parametrize("change", REBINDINGS)
def test_a_change_is_traced_anew_but_a_call_is_not(change):
    model, _ = pair()
    fast(model, **options("cpu"))
    before = last_program(model)
    fast(model, **options("cpu"))
    assert last_program(model) is before
    REBINDINGS[change](model)
    fast(model, **options("cpu"))
    assert last_program(model) is not before


def test_adapters_are_switched_scaled_and_merged(device):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        targets = ["q_proj", "up_proj", "down_proj"]
        configs = [
            peft.LoraConfig(target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM") for _ in "ab"
        ]
        wrapped = peft.get_peft_model(model, configs[0])
        wrapped.add_adapter("other", configs[1])
        return wrapped

    def scale(model):
        last_layer(model.get_base_model()).mlp.down_proj.scaling["other"] *= 8

    models, texts, prints = [adapted(each) for each in pair("llama", device)], [], set()
    changes = (
        lambda model: None,
        lambda model: model.set_adapter("other"),
        scale,
        lambda model: model.merge_adapter(),
        # PEFT unmerges in the next call.
        lambda model: (model.disable_adapter_layers(), model(**prompt(device))),
    )
    for change in changes:
        for model in models:
            change(model)
        texts.append(str(assert_same_tokens(*models, **options(device)).tolist()))
        prints.add(last_program(models[0].get_base_model()))
    assert (len(set(texts)), len(prints)) == (4, 5)


def test_the_key_of_a_graph_follows_the_call():
    keys = []
    graph = types.SimpleNamespace(select=keys.append, run=lambda step: step())
    model, _ = pair()
    fast(model, **options("cpu"))
    workspace._IDLE[model].graph = graph
    calls = {}, {}, {"max_new_tokens": 20}, {"repetition_penalty": 1.5}, {"repetition_penalty": 1.6}, prompt(batch=3)
    for more in calls:
        fast(model, **options("cpu") | more)
    replace_data(model)
    fast(model, **options("cpu") | calls[-1])
    assert [before == after for before, after in itertools.pairwise(keys)] == [True, True, False, False, False, False]


def mix_formats(model):
    attention = last_layer(model).self_attn
    attention.k_proj = NVFP4Linear.from_linear(attention.k_proj)


def mix_biases(model):
    up = last_layer(model).mlp.up_proj
    up.bias = torch.nn.Parameter(torch.linspace(-2, 2, up.out_features, device=up.weight.device))


def mix_norms(model):
    layer = last_layer(model)
    layer.self_attn.k_norm.variance_epsilon = 10.0
    layer.input_layernorm = torch.nn.LayerNorm(128, device=model.device)


@pytest.mark.parametrize("change", [lambda model: quantize(model, "nvfp4"), mix_formats, mix_biases, mix_norms])
def test_other_layers_give_the_stock_tokens(change, device):
    models = pair("qwen3", device)
    before = fast(models[0], **options(device))
    for model in models:
        change(model)
    assert not torch.equal(assert_same_tokens(*models, **options(device)), before)


@pytest.mark.parametrize("head", [FP8Linear, MXFP4Linear, NVFP4Linear])
def test_three_formats_and_a_quantized_head(head, device):
    stock = peaked("qwen3", device)
    formats = itertools.cycle([MXFP4Linear] * 3 + [NVFP4Linear, FP8Linear])
    for name, module in list(stock.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            stock.model.set_submodule(name, next(formats).from_linear(module))
    stock.lm_head = head.from_linear(stock.lm_head)
    with counted_ops() as counts:
        assert_same_tokens(patch(copy.deepcopy(stock)), stock, **options(device))
    assert all(counts[name] for name in ("mxfp4_linear", "fp8_linear", "fused_linear", "decode_attention"))


@pytest.mark.parametrize("format", [None, "nvfp4", "fp8"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_the_ops_of_a_step(family, format, monkeypatch):
    model, launch, steps = pair(family)[0], step.Step._launch, []
    if format:
        quantize(model, format)

    def counting(self):
        with counted_ops() as counts:
            launch(self)
        steps.append(counts)

    monkeypatch.setattr(step.Step, "_launch", counting)
    fast(model, **options("cpu", max_new_tokens=2))
    expected = {"fused_linear": 4 * LAYERS + 1, "decode_attention": LAYERS, "sample_tokens": 1}
    if format == "fp8":
        expected |= {"fused_linear": 1, "rms_norm": 2 * LAYERS, "swiglu": LAYERS}
        expected |= {"quantize_fp8": 7 * LAYERS, "fp8_linear": 7 * LAYERS}
    assert steps == [expected]


@pytest.mark.full
def test_the_sum_after_a_sublayers_norm_joins_that_norm():
    model, stock = pair("gemma3")
    with counted_ops() as counts:
        assert_same_tokens(model, stock, **options("cpu", max_new_tokens=2))
    assert counts["rms_norm_add"] >= 2 * LAYERS


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_step_launches_four_of_pytorchs_kernels(family, monkeypatch):
    launch, names = step.Step._launch, []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "aten" and not func.is_view:
                names.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    def listing(self):
        with Listing():
            launch(self)

    monkeypatch.setattr(step.Step, "_launch", listing)
    fast(pair(family)[0], **options("cpu", max_new_tokens=2, do_sample=True, top_p=0.9))
    assert names == ["embedding", "embedding", "copy_", "add_"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_loop_and_none_of_its_state(duplicate, device):
    ours, stock = pair("llama", device)
    attributes = set(vars(ours))
    fast(ours, **options(device))
    twin = duplicate(ours)
    assert set(vars(twin)) == attributes and twin not in workspace._IDLE
    replace_data(ours)
    assert_same_tokens(twin, stock, **options(device))


def test_to_transformers_it_is_still_the_stock_class(tmp_path):
    ours, stock = pair()
    assert isinstance(ours, type(stock)) and not ours.is_custom_code()
    ours.set_attn_implementation("eager")
    assert ours.config._attn_implementation == "eager"
    ours.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["LlamaForCausalLM"]
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) is type(stock)


def test_generate_false_keeps_or_restores_the_stock_loop(caplog):
    ours, stock = pair()
    fast(ours, **options("cpu"))
    before = steps_taken()
    for model in (patch(ours, generate=False), patch(copy.deepcopy(stock), generate=False)):
        model.generate(**options("cpu"))
        assert type(model) is type(stock) and model not in workspace._IDLE
    assert steps_taken() == before and not caplog.text


def test_inference_mode_and_then_not(device):
    models = pair("llama", device)
    given = options(device, do_sample=True, repetition_penalty=1.2)
    with torch.inference_mode():
        assert_same_tokens(*models, **given)
    assert_same_tokens(*models, **given)


def test_two_threads_on_one_model(device):
    ours, stock = pair("llama", device)
    calls = [options(device), options(device, input_ids=prompt(device, 2)["input_ids"] // 2 * 2)]
    fast(ours, **calls[0])
    # Each waits for the other at every token, so their steps alternate.
    barrier, results = threading.Barrier(2, timeout=120), {}

    def work(index):
        results[index] = fast(ours, **calls[index], streamer=Recorder(lambda count: barrier.wait())).tolist()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {index: stock.generate(**call).tolist() for index, call in enumerate(calls)}
    assert results[0] != results[1]


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interrupted_call_leaves_the_model_usable(error, device):
    def interrupt(count):
        if count == 4:
            raise error

    models = pair("llama", device)
    with pytest.raises(error), on_our_loop():
        models[0].generate(**options(device), streamer=Recorder(interrupt))
    assert_same_tokens(*models, **options(device))


def test_the_workspace_dies_with_the_model_and_needs_no_collection(device):
    model, _ = pair("llama", device)
    fast(model, **options(device))
    held = weakref.ref(workspace._IDLE[model]._tensors["keys", 0])
    gc.disable()
    try:
        del model
        assert held() is None
    finally:
        gc.enable()


def test_a_large_cache_is_not_kept(monkeypatch, device):
    models = pair("llama", device)
    monkeypatch.setattr(workspace, "_most_kept_bytes", lambda device: 1000)
    for _ in range(2):
        assert_same_tokens(*models, **options(device))
        assert not workspace._IDLE[models[0]]._tensors
