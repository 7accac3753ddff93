import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import casts, checks
from torch_blockops.ops.parallelism import Arguments, Parallelism, Split
from torch_blockops.ops.registry import Call, define
from torch_blockops.reference import attention as reference
from torch_blockops.reference.norm import rms_norm
from torch_blockops.reference.rope import rotate

MOST_NEW_TOKENS = 16


def _check_heads(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.floating(op, "q", q)
    if q.ndim != 4 or not 1 <= q.shape[2] <= MOST_NEW_TOKENS or q.shape[1] == 0 or q.shape[3] == 0:
        raise checks.bad_shape(op, "q", q, f"[B, H, S, D], with S from 1 to {MOST_NEW_TOKENS} and H and D above 0")
    batch, heads, tokens, head_dim = q.shape
    checks.dtype(op, "k", k.dtype, (q.dtype,))
    if k.ndim != 4 or (k.shape[0], *k.shape[2:]) != (batch, tokens, head_dim) or k.shape[1] == 0 or heads % k.shape[1]:
        raise checks.bad_shape(op, "k", k, f"[{batch}, KV, {tokens}, {head_dim}], with KV a divisor of {heads}")
    checks.same_device(op, "k", k, "q", q)
    checks.alike(op, "v", v, "k", k)


def _check_caches(op: str, key_cache: Tensor, value_cache: Tensor, k: Tensor) -> None:
    batch, heads, tokens, head_dim = k.shape
    checks.dtype(op, "key_cache", key_cache.dtype, (k.dtype,))
    shape = key_cache.shape
    if key_cache.ndim != 4 or (*shape[:2], shape[3]) != (batch, heads, head_dim) or not tokens <= shape[2] <= 2**30:
        needed = f"[{batch}, {heads}, C, {head_dim}], with C from {tokens} to 2^30"
        raise checks.bad_shape(op, "key_cache", key_cache, needed)
    checks.same_device(op, "key_cache", key_cache, "k", k)
    checks.alike(op, "value_cache", value_cache, "key_cache", key_cache)
    checks.writable(op, "key_cache", key_cache)
    checks.writable(op, "value_cache", value_cache)
    if key_cache is value_cache:
        raise checks.bad_value(op, "value_cache", "key_cache itself", "another tensor")


def _check_counts(op: str, name: str, counts: Tensor, q: Tensor) -> None:
    checks.dtype(op, name, counts.dtype, (torch.int32, torch.int64))
    if not checks.has_one_of(counts, shapes := [(q.shape[0],), (1,)]):
        raise checks.bad_shape(op, name, counts, checks.listed(shapes))
    checks.same_device(op, name, counts, "q", q)


def _check_together(op: str, **pair: Tensor | None) -> None:
    (first, given), (second, other) = sorted(pair.items(), key=lambda item: item[1] is None)
    if given is not None and other is None:
        raise checks.bad_value(op, second, None, f"a tensor, since {first} is given")


def _check_angles(op: str, cos: Tensor, sin: Tensor, interleaved: bool | None, q: Tensor) -> None:
    batch, _, tokens, head_dim = q.shape
    checks.floating(op, "cos", cos)
    if cos.ndim != 3 or cos.shape[0] not in (batch, 1) or cos.shape[1] != tokens or 2 * cos.shape[2] > head_dim:
        raise checks.bad_shape(op, "cos", cos, f"[{batch} or 1, {tokens}, R/2], with R at most {head_dim}")
    checks.same_device(op, "cos", cos, "q", q)
    checks.alike(op, "sin", sin, "cos", cos)
    if interleaved is None:
        raise checks.bad_value(op, "interleaved", None, "True or False, since cos is given")


class _DecodeAttention(Call):
    def __init__(
        self,
        op: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        lengths: Tensor,
        starts: Tensor | None = None,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        sinks: Tensor | None = None,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        interleaved: bool | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
    ) -> None:
        _check_heads(op, q, k, v)
        _check_caches(op, key_cache, value_cache, k)
        _check_counts(op, "lengths", lengths, q)
        if starts is not None:
            _check_counts(op, "starts", starts, q)
        _check_together(op, cos=cos, sin=sin)
        if cos is not None and sin is not None:
            _check_angles(op, cos, sin, interleaved, q)
        _check_together(op, q_weight=q_weight, k_weight=k_weight)
        if q_weight is not None and k_weight is not None:
            checks.weight(op, "q_weight", q_weight, "q", q)
            checks.weight(op, "k_weight", k_weight, "k", k)
        if sinks is not None:
            checks.floating(op, "sinks", sinks)
            if not checks.has_one_of(sinks, [(q.shape[1],)]):
                raise checks.bad_shape(op, "sinks", sinks, f"[{q.shape[1]}], the heads of q")
            checks.same_device(op, "sinks", sinks, "q", q)
        for name, number in (("scale", scale), ("window", window), ("softcap", softcap)):
            if number is not None and not 0 < number < math.inf:
                raise checks.bad_value(op, name, number, "None, or finite and above 0")
        checks.eps(op, eps)
        self.op, self.device, self.dtype = op, q.device, q.dtype
        self.new, self.caches, self.lengths, self.starts = (q, k, v), (key_cache, value_cache), lengths, starts
        self.cos, self.sin, self.interleaved = cos, sin, bool(interleaved)
        self.norm_weights, self.eps, self.weight_offset = (q_weight, k_weight), eps, weight_offset
        self.sinks, self.scale, self.window, self.softcap = sinks, scale, window, softcap

    def allocate(self) -> Tensor:
        batch, heads, tokens, head_dim = self.new[0].shape
        return self.new[0].new_empty(batch, tokens, heads, head_dim)

    @property
    def _is_ring(self) -> bool:
        return self.window is not None and self.caches[0].shape[2] >= self.window + self.new[0].shape[2] - 1

    @property
    def _scale(self) -> float:
        return self.scale or self.new[0].shape[3] ** -0.5

    def _positioned(self, heads: Tensor, norm_weight: Tensor | None) -> Tensor:
        if norm_weight is not None:
            heads = rms_norm(heads, norm_weight, self.eps, self.weight_offset, self.dtype)
        return heads if self.cos is None or self.sin is None else rotate(heads, self.cos, self.sin, self.interleaved)

    def _refuse_overlap(self) -> None:
        """Only real tensors have an address to compare."""
        keys, values = self.caches
        if keys.numel() and keys.data_ptr() == values.data_ptr():
            raise checks.bad_value(self.op, "value_cache", "in the memory of key_cache", "apart from it")

    def reference(self) -> Tensor:
        self._refuse_overlap()
        batch, _, tokens, _ = self.new[0].shape
        lengths, slots = self.lengths.long().expand(batch), self.caches[0].shape[2]
        lost = reference.overflows(lengths, tokens, slots, self._is_ring)
        if self.device.type == "cpu" and lost.any():
            raise IndexError(
                f"blockops.{self.op}: lengths holds {int(lengths[lost][0])}, "
                f"after which a cache of {slots} slots has no room for {tokens} more"
            )
        q, k = map(self._positioned, self.new[:2], self.norm_weights)
        for cache, new in zip(self.caches, (k, self.new[2]), strict=True):
            reference.append(cache, new, lengths, lost)
        seen = reference.visible(lengths, self.starts, tokens, slots, self.window)
        result = reference.attend(q, *self.caches, seen, self.sinks, self._scale, self.softcap)
        return result.masked_fill_(lost[:, None, None, None], torch.nan)

    def run_on_cuda(self) -> tuple[Any, Any]:
        if gpu.runs_kernels(self.device.index) and gpu.kernels.attention.takes(self.new[0]):
            return super().run_on_cuda()
        return self.reference(), None

    def launch(self, outputs: Tensor) -> Any:
        self._refuse_overlap()
        attention = gpu.kernels.attention
        tensors = attention.Tensors(
            *self.new,
            *self.caches,
            outputs,
            self.lengths,
            self.starts,
            self.cos,
            self.sin,
            *self.norm_weights,
            self.sinks,
        )
        options = attention.Options(
            self._scale, self.window, self._is_ring, self.softcap, self.interleaved, self.eps, self.weight_offset
        )
        return attention.launch(tensors, options)


class _SequencesOrHeads(Parallelism):
    def splits(self, call: Arguments) -> Iterator[Split]:
        by_head = "q", "k", "v", "key_cache", "value_cache"
        may_be_shared = call.along(0, "lengths", "starts", "cos", "sin")
        by_sequence = [name for name in may_be_shared if call[name].shape[0] == call.shape[0]]
        yield Split(call.along(0, *by_head, *by_sequence), (0,))
        # Equal shares of the key heads keep each group of query heads with its keys.
        yield Split(call.along(1, *by_head) | call.along(0, "sinks"), (2,), ((call["k"].shape[1], 1),))


def _to_the_cache_dtype(args: casts.Args, dtype: torch.dtype) -> casts.Args:
    """The cache is changed in place, so it is q, k and v that must give way."""
    return (*casts.cast(args[:3], args[3].dtype), *args[3:]) if casts.is_mixable(args[3]) else args


define(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor lengths, "
    "Tensor? starts=None, Tensor? cos=None, Tensor? sin=None, Tensor? q_weight=None, Tensor? k_weight=None, "
    "Tensor? sinks=None, *, float? scale=None, int? window=None, float? softcap=None, bool? interleaved=None, "
    "float eps=1e-06, float weight_offset=0.0) -> Tensor",
    _DecodeAttention,
    parallelism=_SequencesOrHeads(),
    autocast=_to_the_cache_dtype,
)
