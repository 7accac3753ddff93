"""Coordinate descent over the tunings of launches that run one after another."""

import multiprocessing
import statistics
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.timing import capture
from benchmarks.tuning.launches import Launch
from cute_kernels.runtime import cache

_SHOWN = 4
# Tunings differ in the order of their sums, and the layers that follow spread the difference.
_MOST_ERROR = 0.05
# A tuning must win by this share to replace the one that stands.
_LEAST_GAIN = 0.001


def _build(program: cache.Program) -> None:
    cache.load(program)


class Search:
    """Make it before CUDA starts, since it forks the processes that compile."""

    def __init__(self, kinds: list[str]) -> None:
        self._kinds, self._compilers = kinds, multiprocessing.get_context("fork").Pool()

    def __call__(self, title: str, launches: Mapping[str, Launch], work: Callable[[], Tensor], calls: int) -> None:
        expected, pool = work().float(), torch.cuda.graph_pool_handle()
        # The pool lives only while a graph uses it.
        with capture(pool) as _keeper:
            work()

        def microseconds() -> float:
            with capture(pool) as graph:
                result = work()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
            for mark in marks:
                graph.replay()
                mark.record()
            if not (result - expected).norm() <= _MOST_ERROR * expected.norm():
                raise RuntimeError(f"{title}: wrong result with {[each.choice for each in launches.values()]}")
            return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) * 1e3 / calls

        print(f"== {title}: {microseconds():.2f} us as tuned now")
        for kind in self._kinds:
            self._compile(launches, kind, work)
            for name, launch in launches.items():
                standing, times = launch.choice, {}
                for choice in dict.fromkeys([standing, *launch.neighbours(kind)]):
                    launch.choice = choice
                    times[choice] = microseconds()
                ranked = sorted(times, key=times.__getitem__)
                launch.choice = ranked[0] if times[ranked[0]] < (1 - _LEAST_GAIN) * times[standing] else standing
                for choice in ranked[: _SHOWN * (len(ranked) > 1)]:
                    print(f"  {name} {kind}: {times[choice]:.2f} {choice}")
        print(f"== {title}: {microseconds():.2f} us at best")
        for name, launch in launches.items():
            print(f"== {name}: {launch.choice}", flush=True)

    def _compile(self, launches: Mapping[str, Launch], kind: str, work: Callable[[], Tensor]) -> None:
        standing, wanted = {each: each.choice for each in launches.values()}, set()

        def note(program: cache.Program) -> Callable[..., Any]:
            wanted.add(program)
            return lambda *_: None

        with mock.patch.object(cache, "load", note):
            for launch in standing if kind != "pacing" else ():
                for choice in launch.neighbours(kind):
                    launch.choice = choice
                    work()
                launch.choice = standing[launch]
        self._compilers.map(_build, [each for each in wanted if not cache.entry_path(each).exists()], chunksize=1)
