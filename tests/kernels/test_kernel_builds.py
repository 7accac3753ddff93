"""Every kernel compiles, GPU or not."""

import pytest
import torch
from op_inputs import FUSED_DUALS, TRANSPOSING, make_inputs, shape_for
from paths import POOL_PATHS, QK_NORM_ROPE_PATHS
from samples import BACKWARD_OPS, CORE_OPS, KERNEL_OPS, SAMPLES

pytest.importorskip("cutlass")

from compile_only import kernels_of

from cute_kernels.runtime import device

# The other backward ops run their forward op's kernel. These have their own, and then one that adds up partial sums.
WEIGHT_GRADIENTS = ["_rms_norm_backward", "_qk_norm_rope_backward"]
SAME_KERNEL = ["global_avg_pool", "global_lp_pool"]  # as global_max_pool


@pytest.mark.parametrize("name", KERNEL_OPS + BACKWARD_OPS)
def test_every_sample_builds_for_hopper(name, assert_builds):
    assert_builds({kernel for sample in SAMPLES[name] for kernel in kernels_of(name, *sample.make("cpu"))})


@pytest.mark.parametrize(
    "name", ["rms_norm", "fused_add_rms_norm_inplace", "fused_add_rms_norm_nvfp4", "rms_norm_fp8", "rms_norm_fp8_dual"]
)
def test_a_row_too_wide_for_registers_builds(name, assert_builds):
    assert_builds(kernels_of(name, *make_inputs(name, "cpu", (2, 131072))))


@pytest.mark.parametrize("name", ["dequantize_nvfp4", "dequantize_fp8", "swiglu_mxfp8", "quantize_fp8_dual"])
def test_a_row_with_64_bit_columns_builds(name, assert_builds):
    args, kwargs = make_inputs(name, "cpu", (1, 128))
    wide = [t.new_empty(1, t.shape[1] * (2**20 + 1)) if t.ndim == 2 else t for t in args]
    assert_builds(kernels_of(name, wide, kwargs))


@pytest.mark.parametrize("name, path", [("_qk_norm_rope_backward", "many-96"), ("qk_norm_rope", "many-768")])
def test_several_heads_a_thread_fit_in_shared_memory(name, path, assert_builds):
    shape, dtype, options = QK_NORM_ROPE_PATHS[path]
    assert_builds(kernels_of(name, *make_inputs(name, "cpu", shape, dtype, **options)))


@pytest.mark.parametrize("path", POOL_PATHS)
def test_a_pool_takes_a_few_launches(path):
    shape, dtype, options = POOL_PATHS[path]
    assert 1 <= len(kernels_of("global_max_pool", *make_inputs("global_max_pool", "cpu", shape, dtype, **options))) <= 3


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
@pytest.mark.parametrize("name", [name for name in KERNEL_OPS if name in CORE_OPS and name not in SAME_KERNEL])
def test_builds_for_other_architectures(name, capability, assert_builds):
    assert_builds(kernels_of(name, *SAMPLES[name][0].make("cpu"), capability))


@pytest.mark.parametrize("name, inputs", [("quantize_fp8_dual", 1), ("swiglu_fp8_dual", 2)])
def test_many_row_scales_take_a_second_kernel_that_builds(name, inputs, assert_builds):
    kernels = kernels_of(name, [torch.empty(8192, 4096, dtype=torch.bfloat16)] * inputs, {})
    assert len(kernels) == 2
    assert_builds(kernels)


@pytest.mark.parametrize("name", WEIGHT_GRADIENTS)
def test_backward_ops_build_for_ampere(name, assert_builds):
    assert_builds(kernels_of(name, *SAMPLES[name][0].make("cpu"), 80))


@pytest.mark.parametrize("name", KERNEL_OPS + WEIGHT_GRADIENTS)
def test_the_number_of_rows_picks_among_a_few_kernels(name):
    counts = [*range(1, 301), 2048, 16411]
    calls = (make_inputs(name, "cpu", shape_for(name, rows)) for rows in counts)
    # Rows become the width of a transposed output, whose stores follow their count modulo 4 and 16.
    most = 4 if name in TRANSPOSING + FUSED_DUALS + WEIGHT_GRADIENTS else 2
    most += 2 * name.endswith("norm_fp8_dual")  # the row kernel's
    assert 1 <= len({kernel for call in calls for kernel in kernels_of(name, *call)}) <= most


@pytest.mark.parametrize("major, minor, name", [(7, 5, None), (8, 6, "sm_86"), (9, 0, "sm_90a"), (99, 0, None)])
def test_which_gpus_are_supported(major, minor, name):
    architecture = device.architecture_of(major, minor)
    assert (architecture and architecture.name) == name
