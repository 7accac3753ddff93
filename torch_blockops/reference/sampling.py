from typing import NamedTuple

from torch import Tensor


class Filters(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float


def sample(logits: Tensor, noise: Tensor | None, filters: Filters) -> Tensor:
    greedy = logits.argmax(-1, keepdim=True)
    if noise is None:
        return greedy.squeeze(-1).contiguous()
    scores = logits.double()
    largest = scores.gather(-1, greedy)
    odds = ((scores - largest) / filters.temperature).exp()
    if 0 < filters.top_k < scores.shape[-1]:
        odds = odds.masked_fill(scores < scores.topk(filters.top_k).values[..., -1:], 0)
    kept = (odds >= filters.min_p) & (odds > 0)
    if filters.top_p < 1:
        order = scores.argsort(dim=-1, stable=True).flip(-1)
        ranked = odds.gather(-1, order)
        above = ranked.cumsum(-1) - ranked
        inside = (above < filters.top_p * odds.sum(-1, keepdim=True)) | (above == 0)
        kept &= inside.scatter(-1, order, inside)
    chosen = (odds / noise).where(kept, -1).argmax(-1, keepdim=True)
    return chosen.where(largest.isfinite(), greedy).squeeze(-1).contiguous()
