"""The launches of a LLaMA-3-8B layer, each with a tuning that can be set from outside."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import torch_blockops
from cute_kernels import attention, gemm
from cute_kernels.gemm.many_rows import tuning as many_rows
from cute_kernels.gemm.many_rows.tile import RingLayout
from cute_kernels.gemm.problem import Pacing
from cute_kernels.gemm.shared import SharedLayout, room
from cute_kernels.gemm.tile import ProductTile

HIDDEN, MLP, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 4096, 14336, 32, 8, 128, 128256
_FULL_ENOUGH = 0.72


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Launch:
    """`choice` starts as the family's own, and `asked` holds the arguments from which the family chose it."""

    family: ModuleType
    tunings: Sequence[ModuleType]
    choice: Any = None
    asked: tuple[Any, ...]

    def __call__(self, copy: int, x: Tensor, residual: Tensor) -> Tensor:
        raise NotImplementedError

    def tiles(self) -> Iterator[Any]:
        """Choices that each need a kernel of their own."""
        raise NotImplementedError

    def neighbours(self, kind: str) -> list[Any]:
        return list(self.tiles()) if kind == "tile" else []

    @contextmanager
    def tuned(self) -> Iterator[None]:
        def choose(own: Callable[..., Any], *asked: Any) -> Any:
            self.asked, self.choice = asked, self.choice or own(*asked)
            return self.choice

        self.family.plan._plan.cache_clear()
        with ExitStack() as stack:
            for each in self.tunings:
                stack.enter_context(mock.patch.object(each, "choose", functools.partial(choose, each.choose)))
            yield


class Product(Launch):
    family, tunings = gemm, (gemm.tuning, many_rows)

    def __init__(self, weights: str, copies: int, width: int, outputs: Sequence[int], *fused: str) -> None:
        self.width, self._fused, self._norm = width, fused, _random(width) / 8 + 1
        self._columns = outputs[0] if "swiglu" in fused else sum(outputs)
        self._matrices = [[self._matrix(weights, rows) for rows in outputs] for _ in range(copies)]

    def _matrix(self, weights: str, rows: int) -> tuple[Any, ...]:
        weight = _random(rows, self.width) * self.width**-0.5
        if weights == "bf16":
            return weight, None, None, None
        global_scale = torch_blockops.nvfp4_global_scale(weight)
        return *torch_blockops.quantize_nvfp4(weight, global_scale), global_scale, None

    def __call__(self, copy: int, x: Tensor, residual: Tensor) -> Tensor:
        matrices, y, norm = self._matrices[copy], x.new_empty(len(x), self._columns), None
        if "norm" in self._fused and gemm.takes_norm(x, matrices):
            norm = self._norm, 1e-5, 0.0
        elif "norm" in self._fused:
            x = torch_blockops.rms_norm(x, self._norm, 1e-5)
        activation, added = "swiglu" if "swiglu" in self._fused else None, "residual" in self._fused
        with self.tuned():
            gemm.launch(x, matrices, y, False, norm, activation, residual if added else None, bool(self._fused))
        return y

    def tiles(self) -> Iterator[Any]:
        return self._wide_tiles() if isinstance(self.choice, many_rows.Choice) else self._narrow_tiles()

    def _wide_tiles(self) -> Iterator[many_rows.Choice]:
        problem, rows, outputs, multiprocessors = self.asked
        for option, reorders in itertools.product(many_rows.OPTIONS, (False, True)):
            tile, stages = option.tile, RingLayout(problem, option.tile).k_stages
            tiles = many_rows.tile_count(problem, tile, rows, outputs)
            for schedule in many_rows.schedules(tiles, stages, multiprocessors // tile.cluster):
                yield many_rows.Choice(tile, schedule, reorders)

    def _narrow_tiles(self) -> Iterator[tuple[ProductTile, Pacing]]:
        (problem, rows, outputs, _, multiprocessors, _), (own, pacing) = self.asked, self.choice
        for shape in itertools.product((1, 2, 3), (1, 2, 3, 4, 7, 8), (1, 2, 4, 8, 16), (1, 2), (2, 3, 4, 6)):
            plain = ProductTile(*shape, tma=True, rows=own.rows)
            tile = gemm.tuning.spread(problem, plain, outputs, multiprocessors) if own.resident else plain
            if (
                tile is not None
                and 128 <= tile.consumers <= 512
                and 256 <= tile.depth <= 2048
                and tile.outputs <= 256
                and SharedLayout(problem, tile).size <= room(1)
                and gemm.tuning.fullness(problem, tile, rows, outputs, multiprocessors) >= _FULL_ENOUGH
            ):
                yield tile, pacing

    def neighbours(self, kind: str) -> list[Any]:
        tile = self.choice[0]
        if kind == "pacing" and isinstance(tile, ProductTile):
            return [(tile, Pacing(*each)) for each in itertools.product(range(5), range(1, tile.stages + 1))]
        return super().neighbours(kind)


class Attention(Launch):
    family, tunings = attention, (attention.tuning,)
    width = (HEADS + 2 * KV_HEADS) * HEAD_DIM

    def __init__(self, copies: int, batch: int, keys: int) -> None:
        self._caches = _random(copies, 2, batch, KV_HEADS, keys, HEAD_DIM)
        self._lengths, angles = torch.full((batch,), keys - 1, device="cuda"), _random(batch, 1, HEAD_DIM // 2)
        self._angles = angles.cos(), angles.sin()

    def __call__(self, copy: int, x: Tensor, residual: Tensor) -> Tensor:
        heads = x.view(len(x), -1, 1, HEAD_DIM).split([HEADS, KV_HEADS, KV_HEADS], 1)
        y = x.new_empty(len(x), 1, HEADS, HEAD_DIM)
        given = [*heads, *self._caches[copy], y, self._lengths, None, *self._angles, None, None, None]
        with self.tuned():
            attention.launch(
                attention.Tensors(*given), attention.Options(HEAD_DIM**-0.5, None, False, None, False, 0.0, 0.0)
            )
        return y.flatten(1)

    def tiles(self) -> Iterator[Any]:
        _, units, *_, multiprocessors = self.asked
        for splits, (warps, stages) in itertools.product(
            (1, 2, 4, 8, 16), ((2, 2), (4, 1), (4, 2), (4, 3), (8, 1), (8, 2))
        ):
            if units * splits >= multiprocessors // 3 and (splits == 1 or units * splits <= 8 * multiprocessors):
                yield attention.problem.Tile(splits, warps, stages, splits > 1)


def products(weights: str, copies: int, *, fused: bool) -> dict[str, Product]:
    def product(width: int, outputs: list[int], *parts: str) -> Product:
        return (
            Product(weights, copies, width, outputs, *parts)
            if fused
            else Product(weights, copies, width, [sum(outputs)])
        )

    return {
        "qkv": product(HIDDEN, [HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM], "norm"),
        "out": product(HEADS * HEAD_DIM, [HIDDEN], "residual"),
        "gate_up": product(HIDDEN, [MLP, MLP], "norm", "swiglu"),
        "down": product(MLP, [HIDDEN], "residual"),
    }
