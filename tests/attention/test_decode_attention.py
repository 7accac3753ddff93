"""`decode_attention` against fp64, over its options, lengths and layouts."""

import math
import random
from dataclasses import replace

import pytest
import torch
from ampere import as_on_ampere
from attention_steps import BUSY, LLAMA, RING, SLOTS, Layer, Step, assert_within, guarded, memory_of, token_major
from pairwise import as_params, pairwise
from tensors import BF16, FP16, FP32, misaligned, sliced, transposed
from verify import assert_same_bits, bits

from torch_blockops import decode_attention

EDGES = [0, 1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257]


def with_window(kind, layer):
    """The layer with that kind of window, and lengths that reach its edges."""
    last = SLOTS - layer.tokens
    window, slots = {
        None: (None, SLOTS),
        "smallest_ring": (40, 40 + layer.tokens - 1),
        "roomy_ring": (100, 128),
        "unwrapped": (33, SLOTS),
        "one_slot_short_of_a_ring": (last + 2, SLOTS),
    }[kind]
    beyond = [39, 40, 1000, 2**30 - layer.tokens] if slots < SLOTS else [last - 1, last]
    return replace(layer, window=window, slots=slots), EDGES + beyond


OPTIONS = pairwise(
    head_dim=[32, 64, 96, 128, 256],
    group=[1, 3, 4, 7, 8, 16, 32],
    tokens=[1, 2, 5, 16],
    window=[None, "smallest_ring", "roomy_ring", "unwrapped", "one_slot_short_of_a_ring"],
    rotation=[None, "halves", "neighbours", "some_halves", "some_neighbours"],
    layout=[guarded, token_major, misaligned, sliced],
    norm=[None, "norm", "offset_norm"],
    kv_heads=[1, 2, 3],
    dtype=[BF16, FP16],
    softcap=[None, 5.0],
    scale=[None, 0.07],
    sinks=[False, True],
    padded=[False, True],
    joined=[False, True],
    wide=[False, True],
)


@pytest.mark.parametrize("options", as_params(OPTIONS, quick_every=3))
def test_every_pair_of_options(options, device):
    layer, lengths = with_window(options["window"], Layer(**options))
    for tally in (False, True):
        Step(layer, lengths, device, tally=tally).verify()
        Step(layer, lengths[-1:], device, tally=tally).verify()


@pytest.mark.parametrize("layer", [replace(BUSY, head_dim=80), replace(BUSY, dtype=FP32), replace(RING, dtype=FP32)])
def test_heads_and_dtypes_that_have_no_kernel(layer, device):
    Step(layer, EDGES, device).verify()


@pytest.mark.parametrize("layer", [LLAMA, BUSY, RING])
def test_batches_of_1_to_200(layer, device):
    draw = random.Random(0)
    for batch in (1, 2, 3, 8, 33, 67, 200) if device == "cuda" else (1, 3, 67):
        Step(layer, [draw.randint(0, SLOTS - layer.tokens) for _ in range(batch)], device).verify()


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [LLAMA, BUSY, replace(RING, window=9000)])
@pytest.mark.parametrize("lengths", [[1023], [4097], [8192], [39_990], [0, 30_001, 5, 12_345, 1024]], ids=str)
def test_tens_of_thousands_of_keys(lengths, layer):
    layer = replace(layer, slots=10_000 if layer.window else 40_000)
    for tally in (False, True):
        Step(layer, lengths, "cuda", tally=tally).verify()


@pytest.mark.parametrize(
    "layer, keys, tally",
    [(RING, 10, False), (BUSY, 10, False), (replace(RING, window=4000), 4000, True), (BUSY, 20_000, True)],
)
def test_the_tolerance_catches_one_missing_or_extra_key(layer, keys, tally, device):
    layer = replace(layer, slots=keys + 28)
    step = Step(layer, [keys - 1], device, starts=[0], tally=tally)
    with_first_key, with_first_key_expected = step.verify(), step.expected()
    step.starts, step.options["starts"] = [1], step.options["starts"] + 1
    without_it, without_it_expected = step.verify(), step.expected()
    for result, expected in ((without_it, with_first_key_expected), (with_first_key, without_it_expected)):
        with pytest.raises(AssertionError, match="off in"):
            assert_within(result, *expected)


def test_scores_beyond_the_range_of_exp(device):
    step = Step(LLAMA, [300, 70, 0], device)
    # With no softmax shift, fp32 overflows for one sign and gives 0 / 0 for the other.
    for sign in (1, -1):
        step.options["cos"].fill_(1), step.options["sin"].zero_()
        step.q[..., 0], step.k[..., 0], step.caches[0][..., 0] = 64 * sign, 24, 24
        step.verify()


def test_a_window_of_one_returns_the_new_values(device):
    step = Step(replace(RING, window=1, slots=2), [0, 1, 2, 77], device, starts=[0] * 4)
    assert_same_bits(step.verify(), step.v.repeat_interleave(RING.group, 1).transpose(1, 2))


@pytest.mark.parametrize("layer", [BUSY, RING])
@pytest.mark.usefixtures("dirty_allocations")
def test_a_query_that_sees_no_key_gets_zeros(layer, device):
    step = Step(layer, [0, 40, 40], device, starts=[1, 41, 2**30])
    result = step.run()
    assert not result[:, 0].any() and not result[2].any()
    assert result[:2, 1:].any(-1).all() and result.isfinite().all()


def test_one_length_start_and_table_serve_the_whole_batch(device):
    step = Step(BUSY, [70] * 3, device, starts=[9] * 3)
    shared = {name: step.options[name][:1] for name in ("lengths", "starts", "cos", "sin")}
    step.options |= shared
    step.verify()


@pytest.mark.parametrize("layout", [misaligned, sliced, transposed])
def test_the_layout_of_the_new_tokens_changes_no_bit(layout, device):
    step = Step(BUSY, [0, 17, 300], device)
    expected = step.run()
    step.q, step.k, step.v = map(layout, (step.q, step.k, step.v))
    step.options |= {name: layout(t) for name, t in step.options.items() if isinstance(t, torch.Tensor)}
    assert_same_bits(step.verify(), expected)


def test_caches_whose_last_dimension_is_not_dense(device):
    step = Step(LLAMA, [0, 17, 300], device)
    caches = [transposed(cache) for cache in step.caches]
    step.verify()
    assert_within(decode_attention(step.q, step.k, step.v, *caches, **step.options), *step.expected())
    assert_same_bits(caches[1], step.caches[1])
    torch.testing.assert_close(caches[0], step.caches[0], equal_nan=True)


def test_a_nan_stays_in_its_sequence(device):
    step = Step(LLAMA, [300, 300, 300], device)
    expected = step.verify()
    step.caches[0][1, 0, 150, 3] = math.nan
    expected[1, :, : LLAMA.group] = math.nan
    assert_same_bits(step.run(), expected)


@pytest.mark.parametrize("layer", [LLAMA, BUSY, RING])
def test_a_length_past_the_cache_writes_nothing_there(layer, device):
    step = Step(layer, [20, 50, 90], device)
    room = (2**30 if layer.window else layer.slots) - layer.tokens
    memories = [memory_of(cache).clone() for cache in step.caches]
    expected = step.verify()
    expected[1] = math.nan
    caches_after = [cache.clone() for cache in step.caches]
    # An int64 length must not be cut to the 32 bits that would fit.
    for length in (room + 1, room + 1000, 2**31 - 1, -1, -(2**31), *([2**32 + 5] if layer.wide else [])):
        for cache, memory in zip(step.caches, memories, strict=True):
            memory_of(cache).copy_(memory)
        step.options["lengths"][1] = length
        if device == "cpu":
            with pytest.raises(IndexError, match=f"lengths holds {length}"):
                step.run()
        else:
            assert_same_bits(step.run(), expected)
        for cache, memory, after in zip(step.caches, memories, caches_after, strict=True):
            wanted = memory.clone()
            if device == "cuda":
                wanted.as_strided(cache.shape, cache.stride(), cache.storage_offset())[::2] = bits(after)[::2]
            assert torch.equal(memory_of(cache), wanted)


@pytest.mark.parametrize("layer", [LLAMA, BUSY, RING])
def test_the_same_bits_every_time(layer, device):
    slots = 9000 if device == "cuda" else SLOTS
    step = Step(layer if layer.window else replace(layer, slots=slots), [slots - 20, 3, slots // 3], device)
    first = step.verify()
    for _ in range(20 if device == "cuda" else 1):
        assert_same_bits(step.run(), first)


def test_the_size_of_the_cache_changes_no_bit(device):
    step = Step(replace(LLAMA, slots=20000), [6500], device)
    expected = step.run()
    step.caches = [cache[:, :, :7000] for cache in step.caches]
    assert_same_bits(step.run(), expected)


def test_steps_in_a_row_read_what_earlier_steps_wrote(device):
    """From an empty ring until it has wrapped, against attention over all the tokens at once."""
    layer, count = replace(RING, window=7, slots=8), 30
    whole = Step(replace(layer, tokens=count, slots=count), [0, 0], device, starts=[0, 3])
    step, results = Step(layer, [0, 0], device, starts=[0, 3]), []
    for new in zip(*(t.split(layer.tokens, 2) for t in (whole.q, whole.k, whole.v)), strict=True):
        results.append(decode_attention(*new, *step.caches, **step.options))
        step.options["lengths"] += layer.tokens
    whole.caches = whole.k, whole.v
    assert_within(torch.cat(results, 1), *whole.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [LLAMA, BUSY, RING, replace(BUSY, head_dim=80)])
def test_one_graph_serves_changing_lengths(layer):
    layer = layer if layer.window else replace(layer, slots=6000)
    captured, graph = Step(layer, [5, 0], "cuda"), torch.cuda.CUDAGraph()
    captured.run()
    with torch.cuda.graph(graph):
        result = captured.run()

    def tensors(step):
        return step.q, step.k, step.v, *step.caches, *(t for t in step.options.values() if isinstance(t, torch.Tensor))

    def replay():
        graph.replay()
        return result

    for lengths in ([5990, 17], [0, 0], [64, 3000], [5990, 5990], [1, 255]):
        step = Step(layer, lengths, "cuda")
        for target, source in zip(tensors(captured), tensors(step), strict=True):
            target.copy_(source)
        captured.lengths, captured.starts = step.lengths, step.starts
        assert_same_bits(captured.verify(replay), step.run())


def test_two_views_of_one_cache_are_refused(device):
    step = Step(LLAMA, [3, 17], device)
    keys, before = step.caches[0], step.caches[0].clone()
    with pytest.raises(ValueError, match="value_cache is in the memory of key_cache"):
        decode_attention(step.q, step.k, step.v, keys[:], keys[:], **step.options)
    assert_same_bits(keys, before)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("far", ["sequence", "head", "slot"])
def test_caches_of_more_than_2_to_the_31_elements(far):
    step = Step(replace(LLAMA, kv_heads=3), [300, 17, SLOTS - 1], "cuda")
    shape, dim = step.caches[0].shape, ["sequence", "head", "slot"].index(far)
    strides = list(step.caches[0].stride())
    # Each stride fits 32 bits, and its product with the last index does not.
    strides[dim] = (2**31 // (shape[dim] - 1) // 2**20 + 1) * 2**20
    memory = torch.empty(strides[dim] * (shape[dim] - 1) + 2**20, dtype=BF16, device="cuda")
    spread = [memory.as_strided(shape, strides, 2**19 * at).copy_(cache) for at, cache in enumerate(step.caches)]
    expected = step.verify()
    assert_same_bits(decode_attention(step.q, step.k, step.v, *spread, **step.options), expected)
    assert_same_bits(spread, step.caches)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [LLAMA, BUSY, RING, replace(LLAMA, head_dim=256, tokens=16)])
def test_the_code_for_gpus_without_clusters(layer):
    with as_on_ampere():
        for lengths in ([300], [0, 17, 255], EDGES * 4):
            Step(layer, lengths, "cuda").verify()
