"""The loop as users get it: in bf16, on the kernels, from a graph."""

import copy
import gc
import threading

import pytest
import torch
from looping import Recorder, cache_of, fast, loop_everywhere, peaked, prompt, steps_taken  # noqa: F401
from tiny_models import FAMILIES, relative_error, transformers

from examples import train
from torch_blockops import patch, quantize
from torch_blockops.generation import choice, entry, refusal, step, workspace

pytestmark = pytest.mark.gpu
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_p": 0.9}


@pytest.fixture(autouse=True)
def as_shipped(loop_everywhere, monkeypatch):  # noqa: F811
    monkeypatch.setattr(entry, "EVERYWHERE", False)


def patched(family="llama", format=None):
    model = patch(peaked(family, "cuda", torch.bfloat16))
    return quantize(model, format) if format else model


def options(batch=2, **more):
    return prompt("cuda", batch) | {"max_new_tokens": 24} | more


def test_python_runs_twice_for_a_graph_and_not_again(monkeypatch):
    launches, launch = [], step.Step._launch
    monkeypatch.setattr(step.Step, "_launch", lambda self: (launches.append(1), launch(self))[1])
    model = patched()
    first = fast(model, **options())
    assert len(launches) == 2
    assert torch.equal(fast(model, **options()), first)
    fast(model, **prompt("cuda", 2, length=40), max_new_tokens=50)
    assert len(launches) == 2


@pytest.mark.parametrize(
    ("family", "format"), [*((each, None) for each in FAMILIES), ("llama", "nvfp4"), ("qwen2", "nvfp4")]
)
@torch.no_grad()
def test_logits_are_as_near_to_fp32_as_the_stock_models(family, format, monkeypatch):
    stock, ours, count = peaked(family, "cuda", torch.bfloat16), patched(family, format), 48
    exact = copy.deepcopy(stock).float()
    for name, layer in ours.named_modules():
        if hasattr(layer, "weight_packed"):
            for model in (stock, exact):
                model.get_submodule(name).weight.copy_(layer._decoded_weight(torch.float32))

    # Recorded on the GPU, so that replays record too.
    logits, at = torch.zeros(count, 3, stock.config.vocab_size, device="cuda"), torch.zeros(1, device="cuda").long()
    choose = choice.Chooser.choose

    def recording(self, given):
        logits.index_copy_(0, at, given.float()[None])
        at.add_(1)
        choose(self, given)

    monkeypatch.setattr(choice.Chooser, "choose", recording)
    given = options(3, max_new_tokens=count)
    ids = fast(ours, **given)[:, :-1]
    mask = torch.cat((given["attention_mask"], torch.ones_like(ids[:, 12:])), 1)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    expected, theirs = (model(**inputs).logits[:, 11:].transpose(0, 1) for model in (exact, stock))
    assert relative_error(logits, expected) <= 1.1 * relative_error(theirs, expected)


def trained_llama():
    """The example's model, trained by its code until it knows a short text by heart, in Hugging Face's classes."""
    text = train.read_text(None, 64)[:400]
    learner = train.Llama(128, 2).cuda()
    settings = train.parse(["--lr=3e-3", "--steps=250", "--batch=32", "--context=128", "--device=cuda", "--dtype=bf16"])
    assert list(train.train(learner, text, settings))[-1] < 0.2
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=train.BYTES, rms_norm_eps=train.EPS, eos_token_id=None, **sizes)
    model = transformers.LlamaForCausalLM(config)
    pairs = [(model.model.embed_tokens, learner.embedding), (model.lm_head, learner.head)]
    # Each of the example's layers ends in the norm that the next one begins with.
    norms = [*(layer.input_layernorm for layer in model.model.layers), model.model.norm]
    pairs += zip(norms, [learner.norm, *(layer.after_mlp for layer in learner.layers)], strict=True)
    for layer, source in zip(model.model.layers, learner.layers, strict=True):
        pairs += [(getattr(layer.self_attn, f"{name}_proj"), getattr(source, name)) for name in "qkv"]
        pairs += [(getattr(layer.mlp, f"{name}_proj"), getattr(source, name)) for name in ("gate", "up", "down")]
        pairs += [(layer.self_attn.o_proj, source.out), (layer.post_attention_layernorm, source.after_attention)]
    for module, source in pairs:
        module.weight.data.copy_(source.weight)
    return model.to("cuda", torch.bfloat16).eval(), text.long().cuda()


def test_a_trained_model_writes_the_same_text_both_ways():
    stock, text = trained_llama()
    passages = torch.stack([text[start : start + 120] for start in (20, 130, 250)])
    given = {"input_ids": passages[:, :40], "attention_mask": torch.ones_like(passages[:, :40]), "max_new_tokens": 80}
    expected = stock.generate(**given)
    assert (expected == passages)[:, 40:].float().mean() > 0.6, "it should recite its text"
    assert fast(patch(copy.deepcopy(stock)), **given).tolist() == expected.tolist()


@pytest.mark.parametrize("format", [None, "nvfp4", "fp8"])
def test_twenty_runs_give_the_same_bits(format):
    model, runs = patched("llama", format), []
    for run in range(20):
        if run == 10:
            fast(model, **options(1, max_new_tokens=300))  # What came before must not matter.
        torch.manual_seed(0)
        # cuDNN's attention, which the prefill may take, is not deterministic.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            output = fast(model, **options(**SAMPLING), return_dict_in_generate=True)
        runs.append((output.sequences, cache_of(output).layers[-1].values[:, :, 12:]))
    assert all(torch.equal(*each) for run in runs[1:] for each in zip(run, runs[0], strict=True))


def test_others_may_draw_random_numbers_during_a_capture(monkeypatch):
    drawn, launch = [], step.Step._launch

    def launch_beside_a_thread(self):
        if torch.cuda.is_current_stream_capturing():
            thread = threading.Thread(target=lambda: drawn.append(torch.rand(4, device="cuda").sum().item()))
            thread.start()
            thread.join()
        launch(self)

    monkeypatch.setattr(step.Step, "_launch", launch_beside_a_thread)
    fast(patched(), **options())
    assert len(drawn) == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError, RuntimeError])
def test_an_error_during_capture(error, monkeypatch):
    model, launch = patched(), step.Step._launch
    expected = fast(patched(), **options())

    def failing(self):
        launch(self)
        if torch.cuda.is_current_stream_capturing():
            raise error("on purpose")

    with monkeypatch.context() as scope:
        scope.setattr(step.Step, "_launch", failing)
        if error is RuntimeError:
            assert torch.equal(model.generate(**options()), expected)
            assert refusal.reported() == ["generate runs without a CUDA graph, since capture failed: on purpose."]
        else:
            with pytest.raises(error):
                model.generate(**options())
    assert gc.isenabled() and torch.rand(4, device="cuda").isfinite().all()
    assert torch.equal(fast(model, **options()), expected)


def test_another_stream():
    model = patched()
    expected, given = fast(model, **options()), options()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert fast(model, **given).tolist() == expected.tolist()


def test_memory_is_bounded_and_freed_with_the_model():
    fast(patched(), **options(**SAMPLING))  # cuBLAS keeps a workspace.
    gc.collect()
    before, model, reserved = torch.cuda.memory_allocated(), patched(), []
    for call in range(12):
        fast(model, **options(**SAMPLING | {"temperature": 1 + call / 10}))
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]
    del model
    assert torch.cuda.memory_allocated() <= before


def test_a_model_that_leaves_the_gpu_takes_its_cache_along():
    model = patched()
    expected = fast(model, **options())
    assert model.cpu() not in workspace._IDLE
    assert torch.equal(fast(model.cuda(), **options()), expected)


def test_fp32_keeps_the_stock_loop(caplog):
    before = steps_taken()
    patch(peaked("llama", "cuda")).generate(**options())
    assert steps_taken() == before and "torch.float32" in caplog.text


def test_the_host_queues_steps_ahead_of_the_token_it_reads():
    model, queued, before = patched(), [], steps_taken()
    fast(model, **options(1, streamer=Recorder(lambda count: queued.append(steps_taken() - before + 1 - count))))
    assert queued[2:-2] == [2] * 21
