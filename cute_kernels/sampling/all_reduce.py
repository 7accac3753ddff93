from collections.abc import Callable

from cutlass import Int32, Uint32, cute

from cute_kernels.core import ptx
from cute_kernels.core.control import when
from cute_kernels.core.numbers import fragment_of

THREADS, _RECORD = 1024, 16
# A record for each warp, and two sets of one for each CTA.
SHARED_BYTES = 3 * 32 * _RECORD

Words = list[Uint32]
Combine = Callable[[Words, Words], Words]


def _across_lanes(combine: Combine, words: Words, lanes: int) -> Words:
    for level in range(lanes.bit_length() - 1):
        words = combine(words, [cute.arch.shuffle_sync_bfly(word, 1 << level) for word in words])
    return words


class AllReduce:
    """Combines up to four words over all the threads of a cluster. If `combine` commutes, all get the same bits."""

    def __init__(self, shared: Int32, ctas: int, rank: Int32) -> None:
        self._shared, self._ctas, self._rank = shared, ctas, rank
        self._round = fragment_of([Int32(0)], Int32)
        if ctas > 1:
            # A CTA must have started before another writes to it.
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def __call__(self, combine: Combine, words: Words) -> Words:
        thread, count = cute.arch.thread_idx()[0], len(words)

        def store(address: Int32, values: Words, in_cluster: bool = False) -> None:
            ptx.store_shared_words(address, values + [Uint32(0)] * (4 - count), in_cluster=in_cluster)

        def gathered(start: Int32, lanes: int) -> Words:
            return _across_lanes(combine, ptx.load_shared(start + (thread & lanes - 1) * _RECORD, 16)[:count], lanes)

        of_warp = _across_lanes(combine, words, 32)
        when(thread & 31 == 0, lambda: store(self._shared + (thread >> 5) * _RECORD, of_warp))
        cute.arch.barrier()
        of_cta = gathered(self._shared, THREADS // 32)
        if self._ctas == 1:
            cute.arch.barrier()
            return of_cta
        # A CTA that is one round ahead writes to the other set.
        self._round[0] = self._round[0] ^ 1
        inbox = self._shared + (1 + self._round[0]) * (32 * _RECORD)
        own = inbox + self._rank * _RECORD
        when(thread < self._ctas, lambda: store(ptx.in_block_of_cluster(own, thread), of_cta, True))
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        return gathered(inbox, self._ctas)
