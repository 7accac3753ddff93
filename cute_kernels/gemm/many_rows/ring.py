"""Stages in shared memory that a producer fills and consumers empty, in turn."""

from typing import NamedTuple

from cutlass import Int32

from cute_kernels.core import tma
from cute_kernels.core.control import select, when
from cute_kernels.core.numbers import fragment_of


class Ring(NamedTuple):
    start: Int32
    stage_bytes: int
    stages: int
    barriers: Int32

    def set_up(self, producers: int, consumers: int) -> None:
        for stage in range(self.stages):
            tma.make_barrier(self.barriers + 2 * stage * tma.BARRIER_BYTES, producers)
            tma.make_barrier(self.barriers + (2 * stage + 1) * tma.BARRIER_BYTES, consumers)


class Cursor:
    """A stage and a number of laps. It lives in registers, so that loops carry it."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._state = ring, fragment_of([Int32(0), Int32(0)], Int32)

    @property
    def stage(self) -> Int32:
        return self._state[0]

    @property
    def slot(self) -> Int32:
        return self._ring.start + self._state[0] * self._ring.stage_bytes

    @property
    def full(self) -> Int32:
        return self._ring.barriers + self._state[0] * (2 * tma.BARRIER_BYTES)

    @property
    def empty(self) -> Int32:
        return self.full + tma.BARRIER_BYTES

    @property
    def _parity(self) -> Int32:
        return self._state[1] & 1

    def await_full(self) -> None:
        tma.wait(self.full, self._parity)

    def await_empty(self, opening: Int32) -> None:
        """While the ring first fills, no more than `opening` stages are on their way, so that the first comes early."""
        earlier = self.full - opening * (2 * tma.BARRIER_BYTES)
        when((self._state[1] == 0) & (self.stage >= opening), lambda: tma.wait(earlier, Int32(0)))
        tma.wait(self.empty, self._parity ^ 1)

    def advance(self) -> None:
        stage, laps = self._state[0] + 1, self._state[1]
        wraps = stage == self._ring.stages
        self._state[0], self._state[1] = select(wraps, Int32(0), stage), select(wraps, laps + 1, laps)
