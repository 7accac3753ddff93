"""LongRoPE, as Phi-3.5 and Phi-4-mini have it, takes the fast loop on either side of its limit."""

import pytest
import torch
from looping import (
    as_cache,
    assert_same_tokens,
    cache_of,
    fast,
    last_program,
    loop_everywhere,  # noqa: F401
    pair,
    prompt,
    steps_taken,
)

LIMIT = 20


def models(family, device="cpu"):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": LIMIT}
    if family == "llama":
        return pair(family, device, rope_parameters=rope | {"short_factor": [1.5] * 16, "long_factor": [8.0] * 16})
    rope |= {"short_factor": [1.5] * 12, "long_factor": [8.0] * 12, "partial_rotary_factor": 0.75}
    return pair(family, device, rope_parameters=rope, original_max_position_embeddings=LIMIT, initializer_range=0.2)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_each_side_has_its_frequencies_and_both_share_a_trace(family, device):
    (ours, stock), programs = models(family, device), []
    # The first call's last step is at the last position within the limit.
    for length in (12, LIMIT + 1, LIMIT + 4, 8):
        assert_same_tokens(ours, stock, **prompt(device, 2, length), max_new_tokens=LIMIT - 11)
        programs.append(last_program(ours))
    assert all(each is programs[0] for each in programs)


def test_the_first_step_may_be_the_first_beyond_the_limit():
    assert_same_tokens(*models("llama"), **prompt(length=LIMIT), max_new_tokens=9)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_a_call_that_crosses_the_limit_takes_the_stock_loop(family, caplog):
    (ours, stock), before = models(family), steps_taken()
    options = prompt(length=12) | {"max_new_tokens": LIMIT - 10}
    assert torch.equal(ours.generate(**options), stock.generate(**options))
    assert steps_taken() == before and "original_max_position_embeddings" in caplog.text


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 7}], ids=str)
def test_phi3_fills_a_cache_of_its_own_for_a_long_prompt(options):
    """It does so with any kind of RoPE."""
    ours, stock = pair("phi3", original_max_position_embeddings=LIMIT)
    options = options | prompt(batch=2, length=LIMIT + 3) | {"max_new_tokens": 6, "return_dict_in_generate": True}
    actual, expected = fast(ours, **options), stock.generate(**options)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(cache_of(actual).layers[1].keys, cache_of(expected).layers[1].keys)


def test_a_chat_that_phi3_starts_over_takes_the_stock_loop():
    results = []
    for model in models("phi3"):
        first = model.generate(**prompt(), max_new_tokens=4, return_dict_in_generate=True)
        ids, before = torch.cat((first.sequences, prompt()["input_ids"]), 1), steps_taken()
        results.append(model.generate(ids, **as_cache(cache_of(first), model), max_new_tokens=6))
        assert steps_taken() == before
    assert torch.equal(*results)
