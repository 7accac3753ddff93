"""The global pools, from many tiny maps to a few huge ones, in both memory formats."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from benchmarks.cases import inputs
from benchmarks.cases.case import Case
from benchmarks.contender import Contender, ours
from benchmarks.peers import pytorch
from benchmarks.results import CHANNELS_LAST, CONTIGUOUS
from benchmarks.timing import Function

Shape = tuple[int, int, int, int]

_SHAPES = [
    *((batch, 2048, 7, 7) for batch in (1, 32, 1024)),
    (512, 1024, 14, 14),
    (256, 256, 56, 56),
    (8, 3, 2048, 2048),
]
# A window pool gives each map one thread, which only competes on tiny maps.
_WIDEST_WINDOW = 14


def _pool(name: str, shape: Shape, formula: Function, window: Function | None = None, **options: int) -> Case:
    peers = pytorch(formula)
    if window and shape[-1] <= _WIDEST_WINDOW:
        peers.append(Contender("eager window", lambda x: window(x, x.shape[2:])))
    return Case(
        lambda layout: inputs.maps(shape, layout),
        formula,
        [ours(name, lambda op, x: op(x, **options))],
        peers,
        variant="x".join(map(str, shape)),
        only_at=[CONTIGUOUS, CHANNELS_LAST],
    )


def _lp_pool(shape: Shape, p: int) -> Case:
    return _pool("global_lp_pool", shape, lambda x: torch.linalg.vector_norm(x, p, (2, 3), keepdim=True), p=p)


CASES = [
    # PyTorch runs an adaptive average to 1x1 as `mean`.
    *(_pool("global_avg_pool", shape, lambda x: F.adaptive_avg_pool2d(x, 1), F.avg_pool2d) for shape in _SHAPES),
    *(_pool("global_max_pool", shape, lambda x: x.amax((2, 3), keepdim=True), F.max_pool2d) for shape in _SHAPES),
    *(_lp_pool(shape, p=2) for shape in _SHAPES),
    replace(_lp_pool((1024, 2048, 7, 7), p=1), variant="1024x2048x7x7-p1", only_at=[CONTIGUOUS]),
]
