"""Compiles, checks and times the contenders, in processes of their own."""

import copy
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.contender import describe
from benchmarks.products.contenders import CONTENDERS, Product
from benchmarks.products.results import BASELINE, Failure, Timing
from benchmarks.products.weights import MODELS, Weight, random_weight
from benchmarks.workers import Job, Steps

# L2 may keep a weight's scales longer than its codes. With this share, NVFP4's alone fill it twice.
_LINGERING_SHARE = 2 / 9
_GRAPH_SECONDS, _FLOPS = 0.002, 7e14
_ROUNDS = 5
_HEAD_START_CYCLES = 500_000
_MOST_ERRORS = 3


class Clock:
    def __init__(self) -> None:
        # A pool lasts only as long as one of its graphs.
        self._pool, self._graphs = torch.cuda.graph_pool_handle(), list[torch.cuda.CUDAGraph]()

    def __call__(self, copies: Sequence[Product], x: Tensor) -> tuple[float, Tensor]:
        """The median microseconds of a call in a CUDA graph that calls each copy once, and the last result."""
        with timing.capture(self._pool) as graph:
            for each in copies:
                y = each(x)
        self._graphs.append(graph)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
        # Lets the host get ahead, so that no span includes a wait for a launch.
        torch.cuda._sleep(_HEAD_START_CYCLES)
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        spans = map(torch.cuda.Event.elapsed_time, events[:-1], events[1:])
        return statistics.median(spans) * 1e3 / len(copies), y


def _row_error(y: Tensor, exact: Tensor) -> float:
    return ((y.reshape(exact.shape) - exact).norm(dim=1) / exact.norm(dim=1)).max().item()


@dataclass
class ProductsJob(Job):
    """Of the `shares` jobs for the same contenders, each compiles its share, and the first times all."""

    contenders: Sequence[str]
    models: Sequence[str]
    rows: Sequence[int]
    share: int = 0
    shares: int = 1
    measures: bool = True
    device: str = "cuda"

    def __post_init__(self) -> None:
        self.name = " ".join(self.contenders) + (f" ({self.share + 1} of {self.shares})" if self.shares > 1 else "")

    def _x(self, width: int) -> Tensor:
        return torch.randn(max(self.rows), width, dtype=torch.bfloat16, device=self.device)

    def own_rows(self) -> dict[tuple[int, int], list[int]]:
        """By N and K. Neighbouring rows with one K tend to take one kernel, so they stay together."""
        shapes = dict.fromkeys(shape for model in self.models for shape in MODELS[model].values())
        points = sorted({(width, rows) for _, width in shapes for rows in self.rows})
        own = [each for at, each in enumerate(points) if at * self.shares // len(points) == self.share]
        return {shape: chosen for shape in shapes if (chosen := [rows for width, rows in own if width == shape[1]])}

    def prepare(self) -> Steps:
        for name in self.contenders:
            try:
                self._compile(name)
            # A peer may raise anything. Timing it would raise again, and report that.
            except Exception as error:
                if not self.measures:
                    yield Failure(name, describe(error))

    @torch.no_grad()
    def _compile(self, name: str) -> None:
        contender = CONTENDERS[name]
        for (outputs, width), own in self.own_rows().items():
            product = contender.build(random_weight(contender.format, outputs, width, self.device), self.rows)
            x = self._x(width)
            for rows in own:
                product(x[:rows]).sum().item()
            del product, x
            torch.cuda.empty_cache()

    def measure(self) -> Steps:
        if self.share or not self.measures:
            return
        clock = Clock()
        for name in self.contenders:
            errors = 0
            for record in self._records(name, clock):
                errors += isinstance(record, Exception)
                yield Failure(name, str(record)) if isinstance(record, Exception) else record
                if errors == _MOST_ERRORS:
                    break
        del clock
        torch.cuda.empty_cache()

    def _records(self, name: str, clock: Clock) -> Iterator[Timing | Failure | Exception]:
        for model in self.models:
            for label, shape in MODELS[model].items():
                times: dict[int, float] = {}
                try:
                    weight = random_weight(CONTENDERS[name].format, *shape, self.device)
                    for rows, time, error in self._sweep(name, weight, clock):
                        if error is None:
                            times[rows] = time
                        else:
                            yield Failure(name, f"{model} {label}, {rows} rows: wrong, with an error of {error:.3g}")
                except Exception as raised:
                    yield RuntimeError(f"{model} {label}, after {max(times, default=0)} rows: {describe(raised)}")
                yield Timing(model, name, label, times)

    @torch.no_grad()
    def _sweep(self, name: str, weight: Weight, clock: Clock) -> Iterator[tuple[int, float, float | None]]:
        """Rows, microseconds, and the error if that is too large."""
        contender, (outputs, width) = CONTENDERS[name], weight.shape
        x, tolerance = self._x(width), contender.tolerance
        exact = x.float() @ weight.decoded(torch.float32).T
        size = 2 * outputs * width if name == BASELINE else weight.data.nbytes + weight.scales.nbytes
        first = contender.build(weight, self.rows)
        copies = [first, *(copy.deepcopy(first) for _ in range(timing.set_count(int(size * _LINGERING_SHARE)) - 1))]
        for rows in self.rows if tolerance else self.rows[:1]:
            # With many rows the arithmetic sets the time, and a shorter rotation will do.
            count = max(timing.set_count(size), math.ceil(_GRAPH_SECONDS * _FLOPS / (2 * rows * outputs * width)))
            first(x[:rows])
            time, y = clock(copies[:count], x[:rows])
            is_right = tolerance is None or (error := _row_error(y, exact[:rows])) <= tolerance
            yield rows, time, None if is_right else error


def jobs(contenders: Sequence[str], models: Sequence[str], rows: Sequence[int], measures: bool) -> list[ProductsJob]:
    light = [name for name in contenders if not CONTENDERS[name].processes]
    groups = [(light, 1)] * bool(light) + [([name], CONTENDERS[name].processes) for name in contenders]
    return [ProductsJob(names, models, rows, at, shares, measures) for names, shares in groups for at in range(shares)]
