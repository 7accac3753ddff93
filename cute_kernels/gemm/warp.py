"""A warp's share of the product.

A product does not care in which order K is walked. So a thread decodes whatever 32 codes lie side by side, and takes
the values of x that go with them.
"""

import functools
from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, Uint32, cute

from cute_kernels.core import ptx, tensor_cores
from cute_kernels.core.control import when
from cute_kernels.core.numbers import elements, fragment_of
from cute_kernels.gemm import decode
from cute_kernels.gemm.tile import BAND, GROUP, LINE, STEP, ProductTile
from cute_kernels.runtime.device import Architecture

# A thread's words of codes in a row of a step.
_WORDS = 4
# From a band and a word to the two 16x16 tiles that they decode to.
_Weights = Callable[[int, int], list[list[Uint32]]]


class Warp:
    def __init__(self, tile: ProductTile, dtype: Any, architecture: Architecture) -> None:
        self.tile, self.dtype, self.architecture = tile, dtype, architecture
        thread = cute.arch.thread_idx()[0]
        warp = Uint32(cute.arch.make_warp_uniform(thread >> 5))
        # Its place along K, and the thread's row of a group and its place among that row's four threads.
        self.share, self.row, self.quarter = Int32(warp // tile.across), thread >> 2 & 7, thread & 3
        # Neighbouring threads take rows of the weight that lie four apart, which the swizzle puts in different banks.
        self.output = Int32(warp % tile.across) * (tile.bands * BAND) + (self.row & 1) * 4 + (self.row >> 1)
        zeros = [Float32(0.0)] * 4
        self.sums = [[fragment_of(zeros, Float32) for _ in range(tile.groups)] for _ in range(tile.bands)]

    def take(self, slot: Int32) -> None:
        for start in range(0, self.tile.depth, self.tile.along * STEP):
            multiply = self._multiply_in_warpgroup if self.tile.by_warpgroups else self._multiply
            multiply(slot, start, self._weights(slot, start))

    @property
    def _first_value(self) -> Int32:
        return self.share * STEP + self.quarter * 32

    def _weights(self, slot: Int32, start: int) -> _Weights:
        (data, scales, _), row, value = self.tile.panels, self.output, self._first_value
        halves = range(0, self.tile.bands * BAND, BAND // 2)
        codes = [ptx.load_shared(slot + data.place(row, value >> 1, half, start // 2), 16) for half in halves]
        packed = [ptx.load_shared(slot + scales.place(row, value >> 4, half, start // 16), 2)[0] for half in halves]
        factors = [decode.scale_pair(each, self.dtype, self.architecture) for each in packed]

        def pairs(half: int, word: int) -> list[Uint32]:
            unscaled = decode.code_pairs(codes[half][word], self.dtype)
            return [ptx.scale_pair(pair, factors[half], word // 2, self.dtype) for pair in unscaled]

        def tiles(band: int, word: int) -> list[list[Uint32]]:
            upper, lower = pairs(2 * band, word), pairs(2 * band + 1, word)
            return [[upper[at], lower[at], upper[at + 1], lower[at + 1]] for at in (0, 2)]

        return tiles

    def _multiply(self, slot: Int32, start: int, weights: _Weights) -> None:
        tile, x = self.tile, self.tile.panels[-1]
        row, offset = self.row & tile.rows - 1 if tile.rows < GROUP else self.row, 2 * self._first_value
        for word in range(_WORDS):
            places = [x.place(row, offset, group * GROUP, 2 * start + 16 * word) for group in range(tile.groups)]
            values = [decode.four_apart(ptx.load_shared(slot + place, 16)) for place in places]
            for band, sums in enumerate(self.sums):
                for at, wide in zip((0, 2), weights(band, word), strict=True):
                    for four, narrow in zip(sums, values, strict=True):
                        tensor_cores.multiply(four, wide, narrow[at : at + 2], self.dtype)

    def _multiply_in_warpgroup(self, slot: Int32, start: int, weights: _Weights) -> None:
        x = self.tile.panels[-1]
        first = slot + x.start + (self.share * STEP + start) * (2 * x.rows)
        addresses = [first + offset // LINE * LINE * x.rows + offset % LINE for offset in range(0, 2 * STEP, 32)]
        for band, sums in enumerate(self.sums):
            tiles = [each for word in range(_WORDS) for each in weights(band, word)]
            tensor_cores.start_in_warpgroup(sums, tiles, addresses, self.dtype)
        tensor_cores.finish_in_warpgroup([four for sums in self.sums for four in sums])

    def leave_sums(self, shared: Int32) -> None:
        tile = self.tile
        start = shared + tile.sum_place(self.share, 2 * self.quarter, self.output)
        for band, sums in enumerate(self.sums):
            for group, four in enumerate(sums):
                for index, value in enumerate(elements(four)):
                    place = start + tile.sum_place(0, group * GROUP + index % 2, band * BAND + index // 2 * (BAND // 2))
                    store = functools.partial(ptx.store_shared, place, value.bitcast(Uint32))
                    when(tile.rows >= GROUP or 2 * self.quarter + index % 2 < tile.rows, store)
