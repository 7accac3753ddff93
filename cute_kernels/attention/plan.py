import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cute_kernels.attention import tuning
from cute_kernels.attention.kernel import AttentionKernel, CombineKernel
from cute_kernels.attention.problem import PARTIAL_BYTES, STRIDED_DIMS, Problem, Tensors
from cute_kernels.attention.unit import FARTHEST
from cute_kernels.core.operands import VECTOR_BYTES, Geometry, alignment, describe, has_dense_rows, with_dense_rows
from cute_kernels.runtime import device
from cute_kernels.runtime.steps import Steps


class Options(NamedTuple):
    scale: float
    window: int | None
    is_ring: bool
    softcap: float | None
    interleaved: bool
    eps: float
    weight_offset: float


def takes(q: Tensor) -> bool:
    return q.itemsize == 2 and q.shape[-1] % 32 == 0 and q.shape[-1] <= 256


def _byte_strides(geometry: Geometry, dims: int) -> list[int]:
    """A dimension of one is shared by all the sequences."""
    dtype, shape, strides, _ = geometry
    return [0 if shape[dim] == 1 else strides[dim] * dtype.itemsize for dim in range(dims)]


@functools.lru_cache(maxsize=1024)
def _plan(geometries: tuple[Any, ...], options: Options, device_index: int) -> Steps:
    steps, given = Steps(geometries, device_index), Tensors(*geometries)
    (batch, heads, tokens, head_dim), (_, kv_heads, slots, _) = given.q[1], given.key_cache[1]
    problem = Problem(
        Tensors(*(each and each[0] for each in given)),
        head_dim,
        heads // kv_heads,
        tuning.most_tokens(tokens),
        given.cos[1][-1] if given.cos else 0,
        options.interleaved,
        options.softcap is not None,
    )
    units, places = problem.units(batch, kv_heads, tokens), list(range(len(geometries)))
    tile = tuning.choose(problem, units, slots, steps.architecture, device.multiprocessors(device_index))
    kernels: list[Any] = [AttentionKernel]
    if tile.splits > 1 and not tile.in_cluster:
        places.append(steps.scratch(units * tile.splits * problem.tasks * PARTIAL_BYTES // 4))
        problem = replace(problem, dtypes=problem.dtypes._replace(partials=torch.float32))
        kernels.append(CombineKernel)
    strides = [s for each, dims in zip(given, STRIDED_DIMS, strict=True) if each for s in _byte_strides(each, dims)]
    longest, window = (FARTHEST if options.is_ring else slots) - tokens, min(options.window or FARTHEST, FARTHEST)
    floats = options.scale, options.softcap or 0.0, options.eps, options.weight_offset
    for kernel in kernels:
        arguments = [*strides, batch, kv_heads, tokens, slots, longest, window, *floats]
        steps.add(kernel(steps.architecture, problem, tile), places, arguments)
    return steps


def _in_whole_vectors(cache: Tensor) -> Tensor:
    geometry: Any = describe([cache])[0]
    is_ready = has_dense_rows(geometry) and alignment(geometry) == VECTOR_BYTES
    return cache if is_ready else cache.clone(memory_format=torch.contiguous_format)


def launch(tensors: Tensors, options: Options) -> device.Launch | None:
    if tensors.output.numel() == 0:
        return None
    caches = tensors.key_cache, tensors.value_cache
    key_cache, value_cache = map(_in_whole_vectors, caches)
    ready = tensors._replace(key_cache=key_cache, value_cache=value_cache)
    given = [
        each if each is None or each.ndim == dims else with_dense_rows(each)
        for each, dims in zip(ready[:-1], STRIDED_DIMS, strict=False)
    ]
    launched = _plan(describe(given), options, tensors.q.get_device()).run(given)
    for cache, written in zip(caches, (key_cache, value_cache), strict=True):
        if written is not cache:
            cache.copy_(written)
    return launched
