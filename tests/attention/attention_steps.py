"""The inputs of one `decode_attention` call, and its check against fp64. Every slot that no query may see holds NaN."""

import math
import random
from dataclasses import dataclass

import oracles
import torch
from tensors import BF16, FP16, FP32, filler
from verify import assert_same_bits, bits

from torch_blockops import decode_attention

SLOTS = 320
FP32_ERROR = 1e-6


def guarded(cache):
    return filler((cache.numel() + 2048,), cache)[1024:-1024].view(cache.shape).copy_(cache)


def token_major(cache):
    return guarded(cache.transpose(1, 2)).transpose(1, 2)


@dataclass(frozen=True)
class Layer:
    """What stays the same from step to step of a model."""

    head_dim: int = 128
    group: int = 4
    tokens: int = 1
    dtype: torch.dtype = BF16
    kv_heads: int = 2
    rotation: str | None = "halves"
    norm: str | None = None
    softcap: float | None = None
    sinks: bool = False
    padded: bool = False
    joined: bool = True
    wide: bool = False  # int64 lengths, and fp32 tables, norm weights and sinks
    scale: float | None = None
    window: int | None = None
    slots: int = SLOTS
    layout: object = guarded


LLAMA = Layer()
# Between them, these two turn every option on. Tests share them so that they share kernels.
BUSY = Layer(64, 3, 5, FP16, rotation="some_neighbours", norm="norm", sinks=True, padded=True, wide=True)
RING = Layer(96, 7, 2, rotation=None, softcap=5.0, padded=True, window=100, slots=128)


def first_key(layer, start, query):
    return max(start, 0 if layer.window is None else query - layer.window + 1)


def paired(x, cos, sin, interleaved):
    """Each value's partner in the rotation, and the factors of the value and of its partner."""
    first, second = (index.to(x.device) for index in oracles.pair_indices(cos.shape[-1], interleaved))
    partners, own, other = torch.arange(x.shape[-1], device=x.device), torch.ones_like(x), torch.zeros_like(x)
    partners[first], partners[second] = second, first
    cos, sin = cos.double()[:, None], sin.double()[:, None]
    own[..., first], own[..., second], other[..., first], other[..., second] = cos, cos, -sin, sin
    return partners, own, other


def round_with_doubt(exact, error, dtype):
    """The rounded values, and how far from them an evaluation with that error may round. Mostly that is 0."""
    return exact.to(dtype).double(), (exact + error).to(dtype).double() - (exact - error).to(dtype).double()


class Step:
    """The arguments of one call.

    With `tally`, all scores are equal and token t's value is 1 at place `t % D`, so the result counts the keys seen.
    Otherwise the scores have a deviation of about 3, and a few keys hold most of the weight.
    """

    def __init__(self, layer, lengths, device, starts=None, tally=False):
        self.layer, self.lengths, self.device = layer, lengths, device
        self.starts = starts or [self._draw_start(at, length) for at, length in enumerate(lengths)]
        self.q, self.k, self.v = self._new_tokens(tally)
        self.caches = self._caches(tally)
        self.options = self._options()

    def _randn(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device).to(dtype or self.layer.dtype)

    def _draw_start(self, at, length):
        """In turn: no padding, some, all of the past, and the first new token too."""
        choices = [0, random.Random(length).randint(0, length), length // 2, length, length + 1]
        return choices[(at + 1) % len(choices)] if self.layer.padded else 0

    def _marks(self, first, end):
        places = torch.arange(self.layer.head_dim, device=self.device)
        return (torch.arange(first, end, device=self.device)[:, None] % len(places) == places).to(self.layer.dtype)

    def _new_tokens(self, tally):
        layer = self.layer
        heads = [layer.kv_heads * layer.group, layer.kv_heads, layer.kv_heads]
        q, k, v = (
            self._randn(len(self.lengths), layer.tokens, sum(heads), layer.head_dim).transpose(1, 2).split(heads, 1)
        )
        q.mul_(0 if tally else 3)
        if tally:
            v.copy_(torch.stack([self._marks(length, length + layer.tokens) for length in self.lengths])[:, None])
        return (q, k, v) if layer.joined else (q.contiguous(), k.contiguous(), v.contiguous())

    def _slots(self, first, end):
        return torch.arange(min(first, end), end, device=self.device) % self.layer.slots

    def _caches(self, tally):
        layer = self.layer
        keys, values = filler((2, len(self.lengths), layer.kv_heads, layer.slots, layer.head_dim), self.q)
        for at, (start, length) in enumerate(zip(self.starts, self.lengths, strict=True)):
            first = min(first_key(layer, start, length), length)
            slots, shape = self._slots(first, length), (layer.kv_heads, length - first, layer.head_dim)
            keys[at][:, slots] = self._randn(*shape)
            values[at][:, slots] = self._marks(first, length) if tally else self._randn(*shape)
        return layer.layout(keys), layer.layout(values)

    def _options(self):
        layer = self.layer
        floats, counts = (FP32, torch.int64) if layer.wide else (layer.dtype, torch.int32)
        options = {"scale": layer.scale, "window": layer.window, "softcap": layer.softcap}
        options["lengths"] = torch.tensor(self.lengths, dtype=counts, device=self.device)
        if layer.padded:
            options["starts"] = torch.tensor(self.starts, dtype=counts, device=self.device)
        if layer.rotation:
            pairs = layer.head_dim // (8 if layer.rotation.startswith("some") else 2)
            angles = 3 * self._randn(len(self.lengths), layer.tokens, 2 * pairs, dtype=FP32)
            # The first half of a table, as a Hugging Face model has it.
            options["cos"], options["sin"] = (table.to(floats)[..., :pairs] for table in (angles.cos(), angles.sin()))
            options["interleaved"] = layer.rotation.endswith("neighbours")
        if layer.norm:
            offset = float(layer.norm == "offset_norm")
            for name, size in (("q_weight", 3), ("k_weight", 1)):
                options[name] = size * (1 + self._randn(layer.head_dim, dtype=floats) / 4) - offset
            options |= {"eps": 0.25, "weight_offset": offset}  # an eps this large shows if it is left out
        if layer.sinks:
            options["sinks"] = 3 + 3 * self._randn(self.q.shape[1], dtype=floats)
        return options

    def run(self, **changes):
        return decode_attention(self.q, self.k, self.v, *self.caches, **self.options | changes)

    def positioned(self, heads, weight_name):
        """q or k as `qk_norm_rope` gives it, and the doubt that fp32 arithmetic leaves about its rounding."""
        options, dtype = self.options, self.layer.dtype
        x, doubt = heads.double(), torch.zeros_like(heads, dtype=torch.float64)
        if self.layer.norm:
            x = oracles.rms_norm(x, options[weight_name], options["eps"], weight_offset=options["weight_offset"])
            x, doubt = round_with_doubt(x, FP32_ERROR * x.abs(), dtype)
        if self.layer.rotation:
            partners, own, other = paired(x, options["cos"], options["sin"], options["interleaved"])
            error = doubt + FP32_ERROR * x.abs()
            error = error * own.abs() + error[..., partners] * other.abs()
            x, doubt = round_with_doubt(x * own + x[..., partners] * other, error, dtype)
        return x, doubt

    def expected(self):
        """The result in fp64 over the caches as a call left them, and the error allowed in each place."""
        q, doubt = self.positioned(self.q, "q_weight")
        sequences = [self._attend(at, q[at], doubt[at]) for at in range(len(q))]
        return [torch.stack(parts).transpose(1, 2) for parts in zip(*sequences, strict=True)]

    def _attend(self, at, q, q_doubt):
        layer, info = self.layer, torch.finfo(self.layer.dtype)
        queries = range(self.lengths[at], self.lengths[at] + layer.tokens)
        firsts = [first_key(layer, self.starts[at], query) for query in queries]
        first = min(firsts[0], queries[0])
        tokens = torch.arange(first, queries.stop, device=self.device)
        keys, values = (cache[at][:, tokens % layer.slots, :].double()[:, None] for cache in self.caches)
        seen = torch.stack([(tokens >= low) & (tokens <= high) for low, high in zip(firsts, queries, strict=True)])
        q, q_doubt = (t.unflatten(0, (layer.kv_heads, layer.group)) for t in (q, q_doubt))

        scale = layer.scale or 1 / math.sqrt(layer.head_dim)
        scores = q @ keys.mT * scale
        if layer.softcap:
            scores = layer.softcap * (scores / layer.softcap).tanh()
        weights = scores.exp() * seen  # fp64 has the range for these scores
        total = weights.sum(-1, keepdim=True)
        if layer.sinks:
            total = total + self.options["sinks"].double().exp().view(layer.kv_heads, layer.group, 1, 1)
        weights = weights / total.clamp(min=1e-300)

        # Rounding the weights, their total and the result costs half an ulp each, of the weighted mean of |v|.
        score_doubt = q_doubt @ keys.abs().mT * scale
        relative = 2 * info.eps + score_doubt + (weights * score_doubt).sum(-1, keepdim=True)
        # In fp16, weights far below the largest are subnormal, and so may the result be.
        smallest = info.tiny * info.eps
        allowed = (weights * relative + smallest / 2 * weights.amax(-1, keepdim=True) * seen) @ values.abs()
        return (weights @ values).flatten(0, 1), (allowed + smallest * (allowed > 0)).flatten(0, 1)

    def verify(self, run=None):
        """Checks the result, the tokens appended, and that no other byte changed."""
        inputs = [t for t in (self.q, self.k, self.v, *self.options.values()) if isinstance(t, torch.Tensor)]
        inputs_before = [t.clone() for t in inputs]
        memories = [memory_of(cache).clone() for cache in self.caches]
        result = (run or self.run)()
        assert result.dtype == self.layer.dtype and result.is_contiguous()
        assert_same_bits(inputs, inputs_before)

        slots = torch.stack([self._slots(length, length + self.layer.tokens) for length in self.lengths])
        where = torch.arange(len(slots), device=self.device)[:, None], slice(None), slots
        keys, values = (cache[where].transpose(1, 2) for cache in self.caches)
        assert_same_bits(values, self.v)
        if self.layer.norm or self.layer.rotation:
            exact, doubt = self.positioned(self.k, "k_weight")
            assert_within(keys, exact, doubt + torch.finfo(keys.dtype).eps * exact.abs())
        else:
            assert_same_bits(keys, self.k)
        for cache, memory in zip(self.caches, memories, strict=True):
            memory.as_strided(cache.shape, cache.stride(), cache.storage_offset())[where] = bits(cache)[where]
            assert torch.equal(memory_of(cache), memory), "something besides the new tokens was written"

        assert_within(result, *self.expected())
        return result


def memory_of(tensor):
    """All of its storage, gaps and margins included."""
    return bits(tensor).as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def assert_within(actual, exact, allowed):
    assert actual.shape == exact.shape
    wrong = ~((actual.double() - exact).abs() <= allowed)
    if wrong.any():
        at, sequences = tuple(wrong.nonzero()[0].tolist()), wrong.nonzero()[:, 0].unique().tolist()
        raise AssertionError(
            f"off in {int(wrong.sum())} of {wrong.numel()} places, in sequences {sequences}; "
            f"at {at} got {actual[at].item()}, expected {exact[at].item()} within {allowed[at].item()}"
        )
