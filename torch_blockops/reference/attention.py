"""Attention over a KV cache, in fixed shapes and without asking the host, so that a CUDA graph can hold it."""

import torch
from torch import Tensor

from torch_blockops.reference.precision import rounded


def overflows(lengths: Tensor, new_tokens: int, slots: int, is_ring: bool) -> Tensor:
    """Which sequences' new tokens have no place in the cache."""
    return (lengths < 0) | (lengths > (2**30 if is_ring else slots) - new_tokens)


def append(cache: Tensor, new: Tensor, lengths: Tensor, lost: Tensor) -> None:
    tokens = lengths[:, None] + torch.arange(new.shape[2], device=new.device)
    slots = (tokens % cache.shape[2])[:, None, :, None].expand(new.shape)
    cache.scatter_(2, slots, cache.gather(2, slots).where(lost[:, None, None, None], new))


def visible(lengths: Tensor, starts: Tensor | None, new_tokens: int, slots: int, window: int | None) -> Tensor:
    """`[B, S, C]`: whether a new token sees the token that a slot holds once all are appended."""
    last = lengths[:, None, None] + (new_tokens - 1)
    held = last - (last - torch.arange(slots, device=lengths.device)) % slots
    queries = lengths[:, None, None] + torch.arange(new_tokens, device=lengths.device)[:, None]
    seen = (held >= 0) & (held <= queries)
    if starts is not None:
        seen = seen & (held >= starts[:, None, None])
    return seen if window is None else seen & (held > queries - window)


def attend(
    q: Tensor, keys: Tensor, values: Tensor, seen: Tensor, sinks: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """Return `[B, S, H, D]`. A slot that no query sees may hold anything."""
    grouped = q.double().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("bkgsd,bkcd->bkgsc", grouped, keys.double()) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.where(seen[:, None, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.double().reshape(keys.shape[1], -1, 1, 1))
    shares = (scores - total).exp().where(seen[:, None, None], 0)
    used = values.double().where(seen.any(1)[:, None, :, None], 0)
    return rounded(torch.einsum("bkgsc,bkcd->bskgd", shares, used).flatten(2, 3), q.dtype).contiguous()
