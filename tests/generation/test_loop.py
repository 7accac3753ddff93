"""In fp32 our rounding is too small to change a token, so every option must give the stock tokens."""

import threading

import pytest
import torch
from looping import (
    Recorder,
    as_cache,
    assert_same_tokens,
    cache_of,
    fast,
    letter_tokenizer,
    loop_everywhere,  # noqa: F401
    on_our_loop,
    pair,
    peaked,
    prompt,
)
from tiny_models import FAMILIES, VOCABULARY, transformers

from torch_blockops import patch
from torch_blockops.generation import kv_cache, workspace

SAMPLINGS = {
    "plain": {"top_k": 0},
    "temperature": {"temperature": 0.3, "top_k": 0},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.4, "top_k": 0},
    "min_p": {"min_p": 0.5, "top_k": 0},
    "all": {"temperature": 0.7, "top_k": 30, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.4},
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("batch", [1, 3])
def test_greedy(family, batch, device):
    tokens = assert_same_tokens(*pair(family, device), **prompt(device, batch), max_new_tokens=20)
    assert len(set(tokens[0, 12:].tolist())) > 5, "a model that repeats itself would hide faults"


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_seed_gives_the_stock_samples(sampling, device):
    options = prompt(device, 2) | SAMPLINGS[sampling]
    assert_same_tokens(*pair("llama", device), **options, do_sample=True, max_new_tokens=12, num_return_sequences=2)


def test_samples_follow_the_models_distribution(device):
    ours, stock = pair("llama", device, num_hidden_layers=1)
    ids, count, top_k = prompt(device, length=2)["input_ids"], 1500, 4
    options = {"do_sample": True, "temperature": 0.2, "top_k": top_k, "max_new_tokens": 2}
    drawn = fast(ours, input_ids=ids.expand(count, -1), **options)[:, 2:]

    def shares(ids):
        values, tokens = stock(ids).logits[0, -1].detach().topk(top_k)
        return zip(tokens, (values / 0.2).softmax(0), strict=True)

    cells = [
        (((drawn[:, 0] == first) & (drawn[:, 1] == second)).sum(), count * share * next_share)
        for first, share in shares(ids)
        for second, next_share in shares(torch.cat((ids, first.view(1, 1)), 1))
    ]
    assert sum(seen for seen, _ in cells) == count
    # Chi-squared with 15 degrees of freedom exceeds this once in 10,000 times.
    assert sum((seen - expected) ** 2 / expected for seen, expected in cells) < 44.3


def test_steps_past_the_end_leave_the_random_state_as_stock_does(device):
    ours, stock = pair("llama", device)
    options = prompt(device) | {"do_sample": True, "max_new_tokens": 200, "eos_token_id": list(range(2, 12))}
    options["min_new_tokens"] = 3
    following = []
    for model in (stock, ours):
        torch.manual_seed(3)
        assert 13 < model.generate(**options).shape[1] < 200
        following.append(torch.rand(4, device=device))
    assert torch.equal(*following)


@pytest.mark.parametrize("penalty", [0.6, 1.8])
def test_repetition_penalty(penalty, device):
    ours, stock = pair("llama", device)
    options = prompt(device, 2) | {"max_new_tokens": 16}
    penalized = assert_same_tokens(ours, stock, **options, repetition_penalty=penalty)
    assert not torch.equal(penalized, assert_same_tokens(ours, stock, **options))


def test_a_penalty_that_overlooks_the_start_of_the_prompt(device):
    models, texts = pair("llama", device), []
    for overlooked in (None, 10):
        processors = transformers.LogitsProcessorList([transformers.RepetitionPenaltyLogitsProcessor(0.2, overlooked)])
        texts.append(assert_same_tokens(*models, **prompt(device, 2), max_new_tokens=6, logits_processor=processors))
    assert not torch.equal(*texts)


def test_several_eos_tokens_and_the_lengths(device):
    ours, stock = pair("llama", device)
    options = prompt(device, 3)
    free = assert_same_tokens(ours, stock, **options, max_length=30)[:, 12:]
    options |= {"eos_token_id": [int(free[0, 2]), int(free[1, 5]), int(free[2, 9]), 10**6], "max_new_tokens": 18}
    stopped = assert_same_tokens(ours, stock, **options)
    assert stopped.shape[1] <= 22 and stopped[0, -1] == 0
    # The first sequence's EOS is its third token, so these are on either side of the limit.
    for minimum in ({"min_new_tokens": 2}, {"min_new_tokens": 3}, {"min_length": 14}, {"min_length": 15}):
        assert_same_tokens(ours, stock, **options, **minimum)


def test_stop_strings(device):
    ours, stock = pair("llama", device)
    tokenizer, options = letter_tokenizer(), prompt(device, 2) | {"max_new_tokens": 24, "eos_token_id": 1}
    free = stock.generate(**options)
    strings = [tokenizer.decode(free[0, 15:17]), tokenizer.decode(free[1, 19:22])]
    assert assert_same_tokens(ours, stock, **options, stop_strings=strings, tokenizer=tokenizer).shape[1] <= 22


def test_a_custom_stopping_criterion_sees_what_it_would_in_the_stock_loop(device):
    seen = []

    def stops(ids, scores):
        seen.append((ids.device, ids.tolist(), scores, torch.rand((), device=device).item()))
        return torch.full((2,), ids.shape[1] == 18, device=ids.device)

    options = {"stopping_criteria": transformers.StoppingCriteriaList([stops]), "do_sample": True, "max_length": 40}
    assert_same_tokens(*pair("llama", device), **prompt(device, 2), **options)
    assert len(seen) == 12 and seen[:6] == seen[6:]


@pytest.mark.parametrize("length", [1, 7])
def test_a_streamer_gets_what_the_stock_loop_gives(length, device):
    ours, stock = pair("llama", device)
    options = prompt(device) | {"max_new_tokens": 20}
    options["eos_token_id"] = int(stock.generate(**options)[0, 11 + length])
    streamers = Recorder(), Recorder()
    results = [model.generate(**options, streamer=each) for model, each in zip((ours, stock), streamers, strict=True)]
    assert torch.equal(*results) and ours in workspace._IDLE
    assert (streamers[0].pieces, streamers[0].ends) == (streamers[1].pieces, 1)


def test_a_streamer_in_a_thread(device):
    ours, stock = pair("llama", device)
    tokenizer, options = letter_tokenizer(), prompt(device) | {"max_new_tokens": 12}
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=120)
    thread = threading.Thread(target=ours.generate, kwargs=options | {"streamer": streamer})
    thread.start()
    text = "".join(streamer)
    thread.join()
    assert text == tokenizer.decode(stock.generate(**options)[0, 12:]) and ours in workspace._IDLE


def test_pipeline(device):
    def texts(model):
        pipeline = transformers.pipeline("text-generation", model, tokenizer=letter_tokenizer(), device=model.device)
        return pipeline(["Hello", "Good-morning"], max_new_tokens=8, do_sample=False, batch_size=2)

    ours, stock = pair("llama", device)
    with on_our_loop():
        assert texts(ours) == texts(stock)


def test_other_forms_of_input(device):
    ours, stock = pair("qwen3", device)
    ids = prompt(device)["input_ids"]
    embeddings = stock.model.embed_tokens(ids).detach()
    for options in (
        {"inputs": ids.int()},
        {"inputs": ids[:, :1]},
        {"inputs": ids.cpu()},
        {"inputs_embeds": embeddings, "repetition_penalty": 1.5},
        {"inputs": ids, "position_ids": torch.arange(12, device=device)[None] // 2},
        {"inputs": ids, "prefill_chunk_size": 5},
    ):
        assert_same_tokens(ours, stock, **options, max_new_tokens=6)


@pytest.mark.parametrize("rope", [{"rope_type": "linear", "factor": 4.0}, {"rope_type": "yarn", "factor": 4.0}])
def test_scaled_rope_and_biases(rope, device):
    overrides = {"rope_parameters": rope | {"rope_theta": 500.0}, "attention_bias": True, "mlp_bias": True}
    assert_same_tokens(*pair("llama", device, **overrides), **prompt(device, 2), max_new_tokens=10)


def assert_same_caches(actual, expected):
    assert type(actual) is type(expected)
    for ours, stock in zip(actual.layers, expected.layers, strict=True):
        assert ours.get_seq_length() == stock.get_seq_length()
        torch.testing.assert_close((ours.keys, ours.values), (stock.keys, stock.values), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3"])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_chat_continues_from_the_returned_cache(family, batch, device):
    models, options = pair(family, device), prompt(device, batch) | {"max_new_tokens": 30}
    free = models[1].generate(**options)[:, 12:].tolist()
    # Each sequence ends early, so the loop has run past the end, and in a batch one of them is padded.
    ends = [next(token for token in free[0][9:] if token not in free[0][:9]), *(row[3] for row in free[1:])]
    with on_our_loop():
        first = [model.generate(**options, eos_token_id=ends, return_dict_in_generate=True) for model in models]
    assert type(first[0]) is type(first[1]) and list(first[0]) == list(first[1])
    assert torch.equal(first[0].sequences, first[1].sequences) and first[0].sequences.shape[1] < 42
    fast(models[0], input_ids=options["input_ids"].flip(1) + (options["input_ids"].flip(1) == 0), max_new_tokens=30)
    assert_same_caches(*map(cache_of, first))

    ids = torch.cat((first[0].sequences, options["input_ids"][:, -3:]), 1)
    mask = torch.cat((options["attention_mask"], torch.ones_like(ids[:, 12:])), 1)
    with on_our_loop():
        second = [
            model.generate(ids, attention_mask=mask, **as_cache(cache_of(each), model), max_new_tokens=4)
            for model, each in zip(models, first, strict=True)
        ]
    assert torch.equal(*second)
    assert_same_caches(*map(cache_of, first))


def test_a_cache_made_without_a_config_keeps_the_tokens_outside_the_window(device):
    models, caches = pair("mistral", device), (transformers.DynamicCache(), transformers.DynamicCache())
    with on_our_loop():
        for model, cache in zip(models, caches, strict=True):
            model.generate(**prompt(device), **as_cache(cache, model), max_new_tokens=9)
    assert_same_caches(*caches)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_cache_grows_as_needed(family, device, monkeypatch):
    monkeypatch.setattr(kv_cache, "_SMALLEST_CAPACITY", 4)
    monkeypatch.setattr(kv_cache, "_ROOM", 2)
    assert_same_tokens(*pair(family, device), **prompt(device, 2, length=5), max_new_tokens=30)


def test_memory_follows_the_tokens_made_and_the_window(device):
    ours, stock = pair("gemma3", device)
    end = int(stock.generate(**prompt(device), max_new_tokens=5)[0, -1])
    assert_same_tokens(ours, stock, **prompt(device), max_new_tokens=10**12, eos_token_id=end)
    held = workspace._IDLE[ours]._tensors
    assert (held["keys", 0].shape[2], held["keys", 1].shape[2]) == (10, 768)


def test_gemma_with_a_vision_tower(device):
    text = peaked("gemma3")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY,
        tie_word_embeddings=False,
    )
    models = [transformers.Gemma3ForConditionalGeneration(config).to(device).eval() for _ in range(2)]
    models[1].model.language_model.load_state_dict(text.model.state_dict())
    torch.nn.init.normal_(models[1].model.multi_modal_projector.mm_input_projection_weight)
    models[0].load_state_dict(models[1].state_dict())
    options = prompt(device, 2) | {"max_new_tokens": 10, "pad_token_id": 0}
    assert_same_tokens(patch(models[0]), models[1], **options)
    options["input_ids"][:, 5:9] = VOCABULARY
    options["token_type_ids"] = (options["input_ids"] == VOCABULARY).long()
    assert_same_tokens(*models, **options, pixel_values=torch.randn(2, 3, 8, 8, device=device))
