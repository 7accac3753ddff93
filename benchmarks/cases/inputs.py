"""Random inputs for a number of tokens, or of a given shape."""

import torch
from torch import Tensor

from benchmarks import formulas
from benchmarks.cases.case import Tensors
from benchmarks.formulas import ROPE_BASE
from benchmarks.results import CHANNELS_LAST

DEVICE = "cuda"
HIDDEN, MLP, Q_HEADS, K_HEADS, HEAD_DIM = 4096, 14336, 32, 8, 128
VOCABULARY = 128256
# Of an NVFP4 weight's bytes.
NVFP4_SCALE_SHARE = 1 / 9


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def norm(rows: int, width: int = HIDDEN) -> Tensors:
    return normal(rows, width), 1 + normal(width) / 4


def add_norm(tokens: int) -> Tensors:
    return normal(tokens, HIDDEN), *norm(tokens)


def plain(tokens: int, width: int = HIDDEN) -> Tensors:
    """Every width has the same number of elements."""
    return (normal(tokens * HIDDEN // width, width),)


def maps(shape: tuple[int, ...], layout: str) -> Tensors:
    """Each map has a mean of its own, far from zero, so that a relative error means something."""
    x = normal(*shape).add_(normal(*shape[:2], 1, 1).abs() + 2)
    return (x.to(memory_format=torch.channels_last) if layout == CHANNELS_LAST else x,)


def whole_tiles(tokens: int) -> Tensors:
    """torchao's kernels take only multiples of 128 rows."""
    return plain(tokens + -tokens % 128)


def swiglu(tokens: int) -> Tensors:
    return (normal(tokens, 2 * MLP),)


def rope(tokens: int) -> Tensors:
    positions = torch.arange(tokens, dtype=torch.int32, device=DEVICE)
    inv_freq = ROPE_BASE ** -(torch.arange(0, HEAD_DIM, 2, device=DEVICE) / HEAD_DIM)
    return normal(tokens, Q_HEADS, HEAD_DIM), normal(tokens, K_HEADS, HEAD_DIM), positions, inv_freq


def rope_table(tokens: int) -> Tensors:
    q, k, positions, inv_freq = rope(tokens)
    return q, k, *formulas.cos_sin(positions, inv_freq), positions


def attention(batch: int, keys: int, tokens: int, heads: int, head_dim: int) -> Tensors:
    """A joined projection, caches that its tokens fill to the last slot, the lengths, cos and sin."""
    caches = (normal(batch, K_HEADS, keys, head_dim) for _ in range(2))
    lengths = torch.full((batch,), keys - tokens, dtype=torch.int32, device=DEVICE)
    angles = 3 * normal(batch, tokens, head_dim // 2)
    return normal(batch, tokens, heads + 2 * K_HEADS, head_dim), *caches, lengths, angles.cos(), angles.sin()


def logits(rows: int) -> Tensors:
    return (2 * normal(rows, VOCABULARY),)
