"""`sample_tokens` against the logits warpers of `transformers` and against `torch.multinomial`."""

import math

import pytest
import torch
from ampere import as_on_ampere
from tensors import BF16, FP16, FP32, every_other, gapped, misaligned, odd_stride, sliced

from torch_blockops import sample_tokens

transformers = pytest.importorskip("transformers")

# What fp32 arithmetic may move a share of the probability by, and the logarithm of a probability over its noise.
SHARE_ERROR, LOG_ERROR = 1e-5, 1e-4
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 1},
    {"top_k": 5, "temperature": 2.5},
    {"top_k": 2000},
    {"top_p": 0.0},
    {"top_p": 0.5},
    {"top_p": 0.95, "temperature": 1.3},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"temperature": 1.5, "top_k": 300, "top_p": 0.8, "min_p": 0.02},
]


def warped(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """fp64 scores, with -inf for the tokens that `generate` would drop."""
    scores = transformers.TemperatureLogitsWarper(temperature)(None, logits.double())
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        dropped = transformers.TopPLogitsWarper(top_p)(None, later_ties_higher(scores)).isneginf()
        scores = scores.masked_fill(dropped, -math.inf)
    return transformers.MinPLogitsWarper(min_p)(None, scores) if min_p else scores


def later_ties_higher(scores):
    """The top-p warper's sort leaves the order of ties open. This settles it, by far less than fp32 can tell."""
    places = torch.arange(scores.shape[-1], dtype=torch.float64, device=scores.device)
    return scores + 2.0**-50 * places * (scores.abs().nan_to_num(posinf=0) + 1e-30)


def surely_and_possibly_kept(logits, filters):
    """The warped scores, with the boundaries moved in and out by fp32's error."""
    results = []
    for shift in (-SHARE_ERROR, SHARE_ERROR):
        moved = dict(filters)
        if "top_p" in filters:
            moved["top_p"] = max(filters["top_p"] + shift, 0.0)
        if "min_p" in filters:
            moved["min_p"] = min(filters["min_p"] * (1 - shift), 1.0)
        results.append(warped(logits, **moved))
    return results


def noise_like(logits):
    return torch.empty(logits.shape, device=logits.device).exponential_()


def noise_at_the_boundary(surely, possibly):
    """The last token that is kept wins, unless one that should be dropped is kept too."""
    last = surely.nan_to_num(neginf=math.inf).argmin(-1, keepdim=True)
    return noise_like(surely).scatter(-1, last, 1e-20).masked_fill(possibly.isneginf(), 1e-32)


def verify(logits, filters):
    surely, possibly = surely_and_possibly_kept(logits, filters)
    for noise in (noise_like(logits), noise_at_the_boundary(surely, possibly)):
        tokens = sample_tokens(logits, noise, **filters)
        assert (tokens.dtype, tokens.shape) == (torch.int64, logits.shape[:-1])
        assert ((tokens >= 0) & (tokens < logits.shape[-1])).all(), filters
        handicap = noise.double().log()
        best, winners = (surely - handicap).max(-1)
        right = (possibly - handicap).gather(-1, tokens[:, None])[:, 0] >= best - LOG_ERROR
        assert right.all(), f"{filters}: got {tokens[~right].tolist()}, expected {winners[~right].tolist()}"


def varied_logits(rows, vocabulary, dtype, device):
    """In turn: peaked, flat, all negative, mostly -inf, and a few values with many ties."""
    logits = 3 * torch.randn(rows, vocabulary, device=device)
    logits[1::5] /= 30
    logits[2::5] -= 40
    logits[3::5, 1:] = logits[3::5, 1:].masked_fill(torch.rand_like(logits[3::5, 1:]) < 0.9, -math.inf)
    logits[4::5] = (logits[4::5] / 2).round()
    return logits.to(dtype)


SIZES = [
    (1, FP32),
    (7, FP16),
    (1000, BF16),
    (1000, FP32),
    (50257, FP16),
    pytest.param(128256, BF16, marks=pytest.mark.full),
    pytest.param(128256, FP32, marks=pytest.mark.full),
    pytest.param(262144, BF16, marks=pytest.mark.full),
]


@pytest.mark.parametrize("vocabulary, dtype", SIZES)
def test_the_token_of_the_warpers_and_the_same_noise(vocabulary, dtype, device):
    batches = (1, 5, 150) if device == "cuda" or vocabulary <= 1000 else (5,)
    for rows in batches:
        logits = varied_logits(rows, vocabulary, dtype, device)
        for filters in FILTERS:
            verify(logits, filters)


@pytest.mark.parametrize("vocabulary, dtype", SIZES)
def test_greedy_takes_the_first_of_the_largest(vocabulary, dtype, device):
    logits = varied_logits(10, vocabulary, dtype, device)
    logits[5, -1] = logits[6, 0] = logits[7, vocabulary // 2 :] = 50
    logits[8] = -math.inf
    expected = [row.index(max(row)) for row in logits.tolist()]
    assert sample_tokens(logits).tolist() == expected
    assert sample_tokens(logits[5]).tolist() == expected[5]
    assert sample_tokens(logits, temperature=0.5, top_k=3, top_p=0.5, min_p=0.1).tolist() == expected


def kept_tokens(row, **filters):
    """Which tokens can be drawn, found by giving each in turn a noise that wins."""
    noise = torch.ones(len(row), len(row), device=row.device).fill_diagonal_(1e-20)
    tokens = sample_tokens(row.repeat(len(row), 1), noise, **filters).tolist()
    return [token for token, drawn in enumerate(tokens) if drawn == token]


def test_ties_at_a_boundary(device):
    row = torch.full((1000,), -3.0, dtype=BF16, device=device)
    ties = list(range(5, 1000, 100))
    row[ties], row[500] = 8.0, 8.6875  # nearly twice as likely as each of the ten
    assert kept_tokens(row, top_k=1) == [500]
    assert kept_tokens(row, top_k=2) == sorted([500, *ties])
    assert kept_tokens(row, top_p=4.5 / 12) == [500, *ties[-3:]]
    assert kept_tokens(row, top_k=2, top_p=11.5 / 12) == sorted([500, *ties])
    assert kept_tokens(row, min_p=0.49) == sorted([500, *ties])
    assert kept_tokens(row, min_p=0.51) == [500]


def test_zeros_of_either_sign_are_ties(device):
    row = torch.tensor([-1.0, -0.0, 0.0, -0.0, -2.0, 0.0, -0.0], dtype=FP16, device=device)
    assert sample_tokens(row).item() == 1
    assert kept_tokens(row, top_k=1) == [1, 2, 3, 5, 6]
    assert kept_tokens(row, top_p=0.3) == [5, 6]


def test_minus_infinity_is_never_drawn(device):
    row = torch.tensor([-math.inf, 1, -math.inf, 0, -math.inf, 2, -math.inf], dtype=FP16, device=device)
    for filters in ({}, {"top_k": 5}, {"top_p": 0.999}, {"temperature": 100.0}):
        assert kept_tokens(row, **filters) == [1, 3, 5]


def test_a_tiny_temperature_is_greedy(device):
    logits = 30 * torch.randn(20, 1000, device=device)
    assert torch.equal(sample_tokens(logits, noise_like(logits), temperature=1e-6, top_p=0.9), logits.argmax(-1))


@pytest.mark.parametrize("vocabulary, dtype", [(7, FP16), (1000, FP32), (50257, FP16)])
def test_rows_that_are_no_distribution_change_no_other(vocabulary, dtype, device):
    logits = varied_logits(7, vocabulary, dtype, device)
    broken, middle = logits.clone(), vocabulary // 2
    broken[1, [0, middle, -1]] = torch.tensor([math.inf, math.nan, math.nan], dtype=dtype, device=device)
    broken[2, [middle, -1]] = math.inf
    broken[4] = -math.inf
    broken[5, -1] = -math.nan
    for noise, filters in ((None, {}), (noise_like(logits), {}), (noise_like(logits), FILTERS[-1])):
        expected = sample_tokens(logits, noise, **filters).tolist()
        expected[1], expected[2], expected[4], expected[5] = middle, middle, 0, vocabulary - 1
        assert sample_tokens(broken, noise, **filters).tolist() == expected


@pytest.mark.parametrize("layout", [sliced, gapped, misaligned, odd_stride, every_other])
def test_any_layout_and_rank(layout, device):
    logits = varied_logits(12, 1000, BF16, device)
    noise, shape = noise_like(logits), (3, 4, 1000)
    expected = sample_tokens(logits, noise, **FILTERS[-1]).view(3, 4)
    assert torch.equal(sample_tokens(layout(logits.view(shape)), noise.view(shape), **FILTERS[-1]), expected)
    assert torch.equal(sample_tokens(logits.view(shape), layout(noise.view(shape)), **FILTERS[-1]), expected)
    assert torch.equal(sample_tokens(layout(logits.view(shape))[:, -1]), logits[3::4].argmax(-1))
    assert sample_tokens(logits[:0], noise[:0]).shape == (0,)


def test_the_same_seed_draws_what_multinomial_draws(device):
    logits, filters = 2 * torch.randn(64, 1000, device=device), {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
    probabilities = warped(logits, **filters).softmax(-1).float()
    for seed in range(3):
        torch.manual_seed(seed)
        expected = torch.multinomial(probabilities, 1)[:, 0]
        torch.manual_seed(seed)
        assert torch.equal(sample_tokens(logits, noise_like(logits), **filters), expected)


@pytest.mark.parametrize("filters", [{}, {"temperature": 1.7, "top_k": 6, "top_p": 0.85, "min_p": 0.05}], ids=str)
def test_the_distribution(filters, device):
    draws = 100_000
    row = torch.tensor([[0.5, -1.0, 2.0, 0.0, 1.25, -2.5, 1.0]], dtype=FP16, device=device)
    logits = row.expand(draws, -1)
    counts = sample_tokens(logits, noise_like(logits), **filters).bincount(minlength=7)

    def chi_square(temperature):
        expected = draws * warped(row, **filters | {"temperature": temperature}).softmax(-1)[0]
        assert not counts[expected == 0].any()
        return ((counts - expected).square() / expected)[expected > 0].sum()

    # With 6 degrees of freedom or fewer, chance passes 33 once in 100,000 seeds.
    temperature = filters.get("temperature", 1.0)
    assert chi_square(temperature) < 33 < chi_square(1.1 * temperature)


@pytest.mark.gpu
def test_a_graph_draws_anew_and_the_same_noise_repeats():
    logits, graph = varied_logits(5, 128256, BF16, "cuda"), torch.cuda.CUDAGraph()
    noise, draws = noise_like(logits), set()
    sample_tokens(logits, noise, top_p=0.9)
    with torch.cuda.graph(graph):
        tokens = sample_tokens(logits, noise.exponential_(), top_p=0.9)
    for _ in range(20):
        graph.replay()
        assert torch.equal(sample_tokens(logits, noise, top_p=0.9), tokens)
        draws.add(tuple(tokens.tolist()))
    assert len(draws) == 20


@pytest.mark.gpu
def test_the_code_for_gpus_without_clusters():
    logits = varied_logits(5, 50257, BF16, "cuda")
    with as_on_ampere():
        for filters in FILTERS:
            verify(logits, filters)
