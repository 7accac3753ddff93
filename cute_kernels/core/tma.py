"""TMA, which copies boxes of a tensor to shared memory, and the mbarriers that it reports to. Needs sm_90."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, Int64, Uint32

from cute_kernels.core import ptx

BARRIER_BYTES = 8


def make_barrier(barrier: Int32, arrivals: int) -> None:
    ptx.effect(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)


def publish_barriers() -> None:
    ptx.effect("fence.mbarrier_init.release.cluster;")


def arrive(barrier: Int32) -> None:
    ptx.effect("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)


def arrive_in_cluster(barrier: Int32, rank: Int32) -> None:
    ptx.effect("mbarrier.arrive.shared::cluster.b64 _, [$0];", ptx.in_block_of_cluster(barrier, rank))


def arrive_after_copies(barrier: Int32) -> None:
    """Once this thread's cp.async copies so far have landed."""
    ptx.effect("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", barrier)


def arrive_expecting(barrier: Int32, byte_count: Int32 | int) -> None:
    ptx.effect("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, Int32(byte_count))


def expect(barrier: Int32, byte_count: Int32) -> None:
    ptx.effect("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$0], $1;", barrier, byte_count)


def send(rank: Int32, address: Int32, words: Sequence[Uint32], barrier: Int32) -> None:
    """Store two or four words in a CTA of the cluster, and count their bytes on its barrier. It needs no fence."""
    name = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{len(words)}.b32"
    places = (ptx.in_block_of_cluster(each, rank) for each in (address, barrier))
    ptx.effect(f"{name} [$0], {ptx.registers(2, len(words))}, [$1];", *places, *words)


def wait(barrier: Int32, parity: Int32) -> None:
    """For the end of the phase with this parity. A new barrier has just ended phase -1."""
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    ptx.effect(f"{{ .reg .pred done; AGAIN: {attempt} @!done bra AGAIN; }}", barrier, parity)


def prefetch_map(tensor_map: Int64) -> None:
    ptx.effect("prefetch.tensormap [$0];", tensor_map)


def copy_box(
    target: Int32, tensor_map: Int64, corner: Sequence[Any], barrier: Int32, *, once: bool, ctas: int = 1
) -> None:
    """Whatever lies outside the tensor arrives as zeros. What is read `once` is the first to leave L2.

    With several `ctas`, each of the cluster's gets the box, and its own barrier counts the bytes.
    """
    coordinates = ", ".join(f"${3 + place}" for place in range(len(corner)))
    name = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = f"[$0], [$1, {{{coordinates}}}], [$2]"
    if ctas > 1:
        name, operands = f"{name}.multicast::cluster", f"{operands}, {2**ctas - 1}"
    text = ptx.with_policy("evict_first", f"{name}.L2::cache_hint {operands}") if once else f"{name} {operands};"
    ptx.effect(text, target, tensor_map, barrier, *map(Int32, corner))


def copy_bytes(target: Int32, source: Int64, byte_count: Int32, barrier: Int32) -> None:
    """Both addresses and the count are multiples of 16."""
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    ptx.effect(text, target, source, byte_count, barrier)


def prefetch_box(tensor_map: Int64, corner: Sequence[Any]) -> None:
    coordinates = ", ".join(f"${1 + place}" for place in range(len(corner)))
    text = f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global [$0, {{{coordinates}}}];"
    ptx.effect(text, tensor_map, *map(Int32, corner))


def is_elected() -> Any:
    """True in one thread of the warp. Behind this test, the assembler starts a copy without a loop over threads."""
    text = "{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 $0, 1, 0, chosen; }"
    return ptx.several(Int32, 1, text, in_order=True)[0] != 0
