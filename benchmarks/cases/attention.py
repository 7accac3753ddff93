"""`decode_attention` with RoPE and the cache write, beside SDPA without them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import checks, formulas
from benchmarks.cases import inputs as make
from benchmarks.cases.case import Case, Tensors
from benchmarks.contender import Contender, ours
from benchmarks.timing import Function


def _split(qkv: Tensor, kv_heads: int) -> Tensors:
    """Views `[B, heads, S, D]` of a joined projection's `[B, S, heads, D]`."""
    return qkv.transpose(1, 2).split([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 1)


def _decode(op: Function, qkv: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, *angles: Tensor) -> Tensors:
    return op(*_split(qkv, keys.shape[1]), keys, values, lengths, None, *angles, interleaved=False), keys, values


def _rotated_and_appended(qkv: Tensor, keys: Tensor, values: Tensor, _: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
    """The queries, and copies of the caches that end in the new tokens."""
    q, k, v = _split(qkv, keys.shape[1])
    q, k = formulas.rope(q, k, cos.float(), sin.float(), interleaved=False)
    keys, values = (torch.cat([cache[:, :, : -new.shape[2]], new], 2) for cache, new in ((keys, k), (values, v)))
    return q.contiguous(), keys, values


def _causal_bias(q: Tensor, keys: Tensor) -> Tensor:
    tokens, length = q.shape[2], keys.shape[2]
    return q.new_full((tokens, length), -torch.inf).triu(length - tokens + 1)


def _folded(q: Tensor, keys: Tensor) -> Tensor:
    """A group's heads as more queries of one head."""
    return q.view(*keys.shape[:2], -1, q.shape[3])


def _attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    scores = _folded(q, keys).float() @ keys.float().mT * q.shape[3] ** -0.5
    weights = (scores.view(*q.shape[:3], -1) + _causal_bias(q, keys)).softmax(-1)
    return (weights.view(scores.shape) @ values.float()).view(q.shape).transpose(1, 2).to(q.dtype)


def _check(outputs: Tensors, inputs: Tensors) -> None:
    q, *caches = _rotated_and_appended(*inputs)
    checks.check_floats(outputs, (_attend(q, *caches), *caches))


def _flash(q: Tensor, keys: Tensor, values: Tensor) -> Tensors:
    # SDPA's own `is_causal` aligns the first query with the first key. Its flash kernel aligns the last ones.
    y = torch.ops.aten._scaled_dot_product_flash_attention(q, keys, values, is_causal=q.shape[2] > 1)[0]
    return y.transpose(1, 2), keys, values


def _cudnn(name: str, fold: bool) -> Contender:
    def arrange(*inputs: Tensor) -> Tensors:
        q, keys, values = _rotated_and_appended(*inputs)
        if q.shape[2] == 1:
            return q, keys, values
        return q, keys, values, _causal_bias(q, keys).repeat(1, 1, q.shape[1] // keys.shape[1] if fold else 1, 1)

    def call(q: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensors:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            y = F.scaled_dot_product_attention(_folded(q, keys) if fold else q, keys, values, bias, enable_gqa=not fold)
        return y.reshape(q.shape).transpose(1, 2), keys, values

    return Contender(name, call, arrange=arrange)


_PEERS = [
    Contender("flash", _flash, arrange=_rotated_and_appended),
    _cudnn("cuDNN", fold=False),
    _cudnn("cuDNN with folded heads", fold=True),
]


def _case(
    batch: int, keys: int, tokens: tuple[int, ...] = (1,), heads: int = make.Q_HEADS, head_dim: int = make.HEAD_DIM
) -> Case:
    return Case(
        lambda new_tokens: make.attention(batch, keys, new_tokens, heads, head_dim),
        lambda *inputs: _attend(*_rotated_and_appended(*inputs)),
        [ours("decode_attention", _decode)],
        _PEERS,
        variant=f"{batch}x{keys}" + ("" if head_dim == make.HEAD_DIM else f"-head{head_dim}"),
        only_at=tokens,
        is_fixed=True,
        check=_check,
    )


CASES = [
    _case(1, 1024),
    _case(1, 8192, tokens=(1, 4)),
    _case(1, 32768),
    _case(16, 2048),
    _case(64, 1024),
    _case(16, 2048, head_dim=64),
    _case(16, 2048, heads=16, head_dim=256),
]
