from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_SUM = 1e-20


class Rule(NamedTuple):
    is_sigmoid: bool
    renormalize: bool
    groups: int
    top_groups: int
    scale: float


def _best(values: Tensor, count: int) -> Tensor:
    """Unlike `topk`, a stable sort says who wins a tie. A GPU sorts by bits, so NaNs and zeros lose their signs."""
    values = (values + 0.0).masked_fill(values.isnan(), torch.nan)
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def picks(logits: Tensor, top_k: int, bias: Tensor | None, rule: Rule, dtype: torch.dtype) -> Tensor:
    """Scores are rounded to `dtype` before they are compared."""
    scores = (logits.sigmoid() if rule.is_sigmoid else logits.softmax(-1)).to(dtype)
    scores = scores if bias is None else scores + bias.to(dtype)
    ranked = logits if bias is None else scores
    if rule.top_groups == rule.groups:
        return _best(ranked, top_k).contiguous()
    size = logits.shape[-1] // rule.groups
    by_group = scores.unflatten(-1, (rule.groups, size))
    kept = _best(by_group.gather(-1, _best(by_group, 2)).sum(-1), rule.top_groups).sort(-1).values
    allowed = (kept[..., None] * size + torch.arange(size, device=logits.device)).flatten(-2)
    return allowed.gather(-1, _best(ranked.gather(-1, allowed), top_k))


def weights(logits: Tensor, indices: Tensor, rule: Rule) -> Tensor:
    if rule.is_sigmoid:
        scores = logits.gather(-1, indices).sigmoid()
        return rule.scale * (scores / (scores.sum(-1, keepdim=True) + _LEAST_SUM) if rule.renormalize else scores)
    logs = logits.log_softmax(-1).gather(-1, indices)
    return rule.scale * (logs.softmax(-1) if rule.renormalize else logs.exp())


def gradient(grad: Tensor, logits: Tensor, indices: Tensor, rule: Rule) -> Tensor:
    shares = weights(logits, indices, rule._replace(scale=1.0))
    # With respect to the logarithms of the picks' scores.
    by_log = rule.scale * grad * shares
    if rule.renormalize:
        by_log = by_log - shares * by_log.sum(-1, keepdim=True)
    if rule.is_sigmoid:
        by_log = by_log * (-logits.gather(-1, indices)).sigmoid()
    spread = torch.zeros_like(logits).scatter(-1, indices, by_log)
    return spread if rule.is_sigmoid or rule.renormalize else spread - logits.softmax(-1) * by_log.sum(-1, keepdim=True)
