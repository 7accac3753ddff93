"""Angles here are `[B or 1, S, R/2]`. Packed tokens count as one sequence."""

import torch
from torch import Tensor

from torch_blockops.reference.precision import gradient_dtype, rounded


def _by_token(heads: Tensor) -> Tensor:
    """View `[B, H, S, D]` or `[T, H, D]` as `[B, S, H, D]`."""
    return heads.transpose(1, 2) if heads.ndim == 4 else heads.unsqueeze(0)


def _pairs(heads: Tensor, pair_count: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    if interleaved:
        return heads[..., 0 : 2 * pair_count : 2], heads[..., 1 : 2 * pair_count : 2]
    return heads[..., :pair_count], heads[..., pair_count : 2 * pair_count]


def positions_by_token(positions: Tensor, heads: Tensor) -> Tensor:
    batch, length = _by_token(heads).shape[:2]
    if positions.ndim == 2:
        return positions
    return positions.unsqueeze(0) if positions.shape[0] == length else positions.unflatten(0, (batch, length))


def frequencies(base: float, pair_count: int, device: torch.device) -> Tensor:
    return base ** -(torch.arange(pair_count, dtype=torch.float64, device=device) / pair_count)


def cos_sin(positions: Tensor, inv_freq: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    angles = positions.double().unsqueeze(-1) * inv_freq.double()
    return angles.cos() * scale, angles.sin() * scale


def outside_table(positions: Tensor, table: Tensor) -> Tensor:
    return (positions < 0) | (positions >= table.shape[0])


def look_up(table: Tensor, positions: Tensor) -> Tensor:
    """Gather rows of a table. A position outside it gets an arbitrary one, for `rotate` to overwrite."""
    if table.shape[0] == 0:
        return table.new_zeros((*positions.shape, table.shape[1]))
    return table[positions.clamp(0, table.shape[0] - 1)]


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, lost: Tensor | None = None) -> Tensor:
    """Turn each pair by its angle. Tokens marked in `lost` become NaN."""
    result = torch.empty_like(heads).copy_(heads)
    u, v = _pairs(_by_token(result), cos.shape[-1], interleaved)
    cos, sin = cos.double().unsqueeze(-2), sin.double().unsqueeze(-2)
    turned_u, turned_v = u * cos - v * sin, u * sin + v * cos
    u.copy_(rounded(turned_u, heads.dtype))
    v.copy_(rounded(turned_v, heads.dtype))
    if lost is not None:
        _by_token(result).masked_fill_(lost[..., None, None], torch.nan)
    return result


def cos_sin_backward(
    grads: list[Tensor], inputs: list[Tensor], pair_count: int, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradients of each token's cos and sin, summed over the heads of q and k."""
    grad, heads = (_by_token(torch.cat(both, 1)).to(gradient_dtype(inputs[0])) for both in (grads, inputs))
    (grad_u, grad_v), (u, v) = _pairs(grad, pair_count, interleaved), _pairs(heads, pair_count, interleaved)
    return (grad_u * u + grad_v * v).sum(2), (grad_v * u - grad_u * v).sum(2)


def table_backward(grad_by_token: Tensor, table: Tensor, positions: Tensor | None) -> Tensor:
    if positions is None:
        return grad_by_token.sum_to_size(table.shape)
    rows = positions.expand(grad_by_token.shape[:2]).clamp(0, table.shape[0] - 1)
    # Each of the two is deterministic on its own device alone. Neither flattens, which an uneven DTensor refuses.
    if table.is_cuda:
        return grad_by_token.new_zeros(table.shape).index_put((rows,), grad_by_token, accumulate=True)
    return torch.ops.aten.embedding_dense_backward(grad_by_token, rows, table.shape[0], -1, False)


def inv_freq_backward(grad_cos: Tensor, grad_sin: Tensor, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
    cos, sin = cos_sin(positions, inv_freq, scale)
    return ((grad_sin * cos - grad_cos * sin) * positions.unsqueeze(-1)).sum((0, 1))
