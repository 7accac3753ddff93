"""The usual call of every op compiles for Hopper. The quick tier takes only some of the other builds."""

import pytest
from samples import BACKWARD_OPS, CORE_OPS, REPLAYED_OPS, SAMPLES

pytest.importorskip("cutlass")

from compile_only import kernels_of

from cute_kernels.runtime import cache


@pytest.mark.parametrize("name", [name for name in CORE_OPS if name in REPLAYED_OPS] + BACKWARD_OPS)
def test_the_first_sample_builds(name, tmp_path):
    kernels = kernels_of(name, *SAMPLES[name][0].make("cpu"))
    assert kernels
    for kernel in kernels:
        cache._compile(kernel, tmp_path / "kernel.o")
        # The host's object file, and the GPU's inside it.
        assert (tmp_path / "kernel.o").read_bytes().count(b"\x7fELF") >= 2
