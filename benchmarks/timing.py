"""Two clocks. Both take turns between the contenders, so that drift hits all alike, and return medians."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

Function = Callable[..., Any]
Arguments = tuple[Any, ...]

_L2_MULTIPLE = 4
_MOST_SETS = 2048
_LEAST_CAPTURE_SECONDS = 0.002
_MOST_CAPTURE_SECONDS = 0.06
_HEAD_START_CYCLES = 2_000_000


def set_count(bytes_per_call: int) -> int:
    """How many argument sets it takes for a call to find nothing of its last turn in the L2 cache."""
    l2_bytes: int = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(max(math.ceil(_L2_MULTIPLE * l2_bytes / bytes_per_call), 2), _MOST_SETS)


def gpu_microseconds(
    functions: Mapping[str, Function], argument_sets: Sequence[Arguments], rounds: int = 9
) -> dict[str, float]:
    """GPU time of one call, from replays of a CUDA graph that rotates through the argument sets."""
    # One pool gives every contender the same output addresses, and saves memory.
    pool = torch.cuda.graph_pool_handle()
    graphs, calls = {}, {}
    for name, function in functions.items():
        calls[name] = _calls_per_graph(function, argument_sets)
        # A live output keeps the allocator from handing its memory, still cached, to the next call.
        outputs: list[Any] = [None] * len(argument_sets)
        with capture(pool) as graphs[name]:
            for call in range(calls[name]):
                turn = call % len(argument_sets)
                outputs[turn] = function(*argument_sets[turn])
        del outputs

    for graph in graphs.values():
        graph.replay()
    spans: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in functions}
    for order in _orders(list(functions), rounds):
        # Lets the host queue the whole round, so that no span includes a wait for a launch.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for name in order:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graphs[name].replay()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in spans[name]) * 1e3 / calls[name]
        for name in functions
    }


def wall_microseconds(
    functions: Mapping[str, Function], arguments: Arguments, *, calls: int, rounds: int, wait_for_gpu: bool
) -> dict[str, float]:
    """Wall-clock time of one call in a plain loop. Without `wait_for_gpu`, that is the host's share alone."""
    for function in functions.values():
        function(*arguments)
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for order in _orders(list(functions), rounds):
        for name in order:
            function = functions[name]
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function(*arguments)
            if wait_for_gpu:
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[name]) * 1e6 / calls for name in functions}


def peak_bytes(step: Function) -> int:
    """Beyond what is held before the step."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def capture(pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """`torch.cuda.graph` without its garbage collection and cache flush, which take longer than a measurement."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin(pool=pool)
        try:
            yield graph
        finally:
            graph.capture_end()


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _calls_per_graph(function: Function, argument_sets: Sequence[Arguments]) -> int:
    """Whole rotations, enough to dwarf the graph's own launch. A very slow function gets fewer sets."""
    seconds = math.inf
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function(*argument_sets[0])
        torch.cuda.synchronize()
        seconds = min(seconds, time.perf_counter() - start)
    rotations = math.ceil(_LEAST_CAPTURE_SECONDS / seconds / len(argument_sets))
    return min(rotations * len(argument_sets), max(int(_MOST_CAPTURE_SECONDS / seconds), 2))


def _orders(names: list[str], rounds: int) -> Iterator[list[str]]:
    for round_index in range(rounds):
        first = round_index % len(names)
        order = names[first:] + names[:first]
        yield order[::-1] if round_index % 2 else order
