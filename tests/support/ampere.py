"""Runs the code for GPUs without FP8 conversion, TMA, clusters or overlapping launches on the GPU at hand."""

from contextlib import contextmanager
from unittest import mock

from torch_blockops.ops import registry

# A captured graph or a queued launch may still refer to these kernels.
_LOADED = {}


@contextmanager
def as_on_ampere():
    from compile_only import forget_plans

    from cute_kernels.runtime import cache, device

    class WithAmpereFeatures(device.Architecture):
        converts_fp8 = compares_pairs = overlaps_launches = is_hopper = False

    def forget():
        forget_plans()
        for replayer in registry._REPLAYERS.values():
            replayer._recordings.clear()

    architecture = WithAmpereFeatures(*device.architecture(0))
    # As tuples the two architectures are equal, so their kernels must be kept apart.
    with (
        mock.patch.object(device, "architecture", return_value=architecture),
        mock.patch.object(cache, "_LOADED", _LOADED),
    ):
        forget()
        try:
            yield
        finally:
            forget()
    assert _LOADED
