from collections.abc import Callable

from cutlass import Float32, cute

from cute_kernels.core.control import when
from cute_kernels.core.numbers import elements, pairwise


def across_threads(
    combine: Callable[[Float32, Float32], Float32], value: Float32, threads: int, groups: int = 1
) -> Float32:
    """Combine a value over each of a block's `groups` runs of `threads` threads, in `pairwise` order.

    Every thread of the block must call it, and each gets its run's result.
    """
    distance = 1
    while distance < min(threads, cute.arch.WARP_SIZE):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
        distance *= 2
    warps = threads // cute.arch.WARP_SIZE
    if warps <= 1:
        return value
    layout = cute.make_layout((warps, groups))
    shared = cute.make_tensor(cute.arch.alloc_smem(Float32, warps * groups, 16), layout)
    thread = cute.arch.thread_idx()[0]
    when(thread % cute.arch.WARP_SIZE == 0, lambda: shared.__setitem__(thread // cute.arch.WARP_SIZE, value))
    cute.arch.barrier()
    by_warp = cute.make_rmem_tensor(warps, Float32)
    cute.autovec_copy(shared[None, thread // threads if groups > 1 else 0], by_warp)
    return pairwise(combine, elements(by_warp))
