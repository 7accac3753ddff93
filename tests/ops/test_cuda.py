"""Streams, graphs and launches."""

import json

import pytest
import torch
from op_inputs import MANY_ROWS, WIDTH, make_inputs, shape_for
from samples import BACKWARD_OPS, CORE_OPS, KERNEL_OPS, OPS, SPLITTING_OPS
from tensors import BF16, dense, lay_out, map_tensors, permuted, randn, sliced, tensors_in
from verify import as_tuple, assert_same_bits, op, run, snapshot, verify

pytestmark = pytest.mark.gpu


def hold_the_stream(cycles=20_000_000):
    """Keeps the current stream busy, so that what is launched next queues up."""
    torch.cuda._sleep(cycles)


def overwrite(targets, sources):
    for target, source in zip(tensors_in(targets), tensors_in(sources), strict=True):
        target.copy_(source)


def other_inputs(name, shape=None):
    """Inputs and their results. The global scale differs from the default one too."""
    args, kwargs = make_inputs(name, "cuda", shape)
    args = map_tensors(lambda t: t if t.ndim else t * 1.5, args)
    return args, run(name, lay_out(dense, args), kwargs)


@pytest.mark.parametrize("name", OPS + BACKWARD_OPS)
def test_runs_on_the_current_stream(name):
    args, kwargs = make_inputs(name, "cuda")
    fresh, expected = other_inputs(name)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda.synchronize()
        run(name, args, kwargs)  # allocating for a new stream may synchronize
        hold_the_stream()
        overwrite(args, fresh)  # a kernel on another stream would run before this
        results = run(name, args, kwargs)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def test_global_scales_on_several_streams_share_no_state():
    inputs = [randn((MANY_ROWS, WIDTH), BF16, "cuda") * 2**i for i in range(4)]
    expected = [op("nvfp4_global_scale")(x) for x in inputs]
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    hold_the_stream()
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for _ in range(10):
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                results.append(op("nvfp4_global_scale")(x))
    torch.cuda.synchronize()
    assert_same_bits(results, expected * 10)


@pytest.mark.parametrize("name", CORE_OPS + BACKWARD_OPS)
@pytest.mark.parametrize("rows", [6, MANY_ROWS])
def test_graph_replay_reads_the_new_inputs(name, rows):
    args, kwargs = make_inputs(name, "cuda", shape_for(name, rows))
    run(name, args, kwargs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(name, args, kwargs)
    for _ in range(3):
        fresh, expected = other_inputs(name, shape_for(name, rows))
        overwrite(args, fresh)
        graph.replay()
        assert_same_bits(results, expected)


@pytest.mark.parametrize("name", OPS + BACKWARD_OPS)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_synchronization(name):
    args, kwargs = make_inputs(name, "cuda")
    expected = run(name, lay_out(dense, args), kwargs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(name, args, kwargs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(results, expected)


def inference_steps(step, x, weight, positions):
    """Kernels back to back, each reading what the one before wrote or overwriting what it read.

    Weights, tables and scales come from the kernel before too, since those are tempting to load early.
    """
    tokens = len(positions)
    for _ in range(2):
        (a,) = step("rms_norm", x, weight)
        y, h = step("fused_add_rms_norm", a, x, a[-1])
        (b,) = step("swiglu", y, h)
        (c,) = step("fused_add_rms_norm_inplace", b, h, b[-1])
        (d,) = step("rms_norm", h, c[-1])
        q, k = d.view(tokens, 4, WIDTH), c.view(tokens, 4, WIDTH)[:, :2]
        cos, sin = d[-tokens:].chunk(2, -1)
        q, k = step("apply_rope_table", q, k, cos, sin, interleaved=False)
        step("apply_rope_inplace", q, k, positions)
        q2, _ = step("apply_rope", q, k, positions)
        step("apply_rope_table_inplace", q, k, *q2[:, -1].chunk(2, -1), interleaved=False)
        (e,) = step("rms_norm", q.view(-1, WIDTH), weight)
        (g,) = step("nvfp4_global_scale", e)
        (e,) = step("dequantize_nvfp4", *step("quantize_nvfp4", e, g), g)
        (e,) = step("dequantize_nvfp4", *step("rms_norm_nvfp4", e, weight, g), g)
        (e,) = step("dequantize_nvfp4", *step("swiglu_nvfp4", e, a, g), g)
        (e,) = step("dequantize_mxfp4", *step("rms_norm_mxfp4", e, e[-1]))
        (e,) = step("dequantize_mxfp8", *step("quantize_mxfp8", e))
        (e,) = step("dequantize_fp8", *step("fused_add_rms_norm_fp8", e, a, weight)[:2])
        (e,) = step("dequantize_fp8", *step("quantize_fp8", e, block="128x128"), block="128x128")
        (e,) = step("dequantize_fp8", *step("quantize_fp8_dual", e)[2:])
        (e,) = step("dequantize_fp8", *step("quantize_fp8_transposed", e))
        for size in (32, 8192):
            (e,) = step("dequantize_block_scaled", *step("quantize_block_scaled", e, size), e.shape, size)
        (x,) = step("dequantize_nvfp4", *step("fused_add_rms_norm_nvfp4", e, x, weight, g)[:2], g)


def reducing_and_backward_steps(step, x, weight, positions):
    tokens = len(positions)
    for _ in range(2):
        (a,) = step("lp_normalize", x, 2, 0)
        (b,) = step("l2_normalize_faithful", a)
        (c,) = step("_lp_normalize_backward", x, b, 2, -1, 0.0)
        d, w = step("_rms_norm_backward", c, x, c[-1], b, 1e-6, 0.0, True)
        (d,) = step("rms_norm", d, w)
        (d,) = step("l2_normalize_faithful", d.view(tokens, 4, WIDTH), 1)
        q, k = step("_swiglu_backward", d, x.view_as(d), d)
        cos, sin = k[:, -1].chunk(2, -1)
        turned = step("qk_norm_rope", q, k, q[-1, 0], k[-1, 0], cos, sin, interleaved=False)
        options = dict(interleaved=False, weight_offset=0.0)
        q, k, *_ = step(
            "_qk_norm_rope_backward", *turned, q, k, weight, turned[1][-1, 0], cos, sin, None, 1.0, **options
        )
        q, k = step("_apply_rope_backward", q, k, positions)
        (w,) = step("global_lp_pool", k.view(1, -1, WIDTH).mT)
        (e,) = step("rms_norm", x, w.flatten())
        step("global_avg_pool", e.view(1, 2, -1))
        (e,) = step("lp_normalize", e)
        step("global_max_pool", e.view(tokens, -1, 4))
        (x,) = step("rms_norm", e)


def chain(steps, *inputs, after_each=lambda: None):
    results = []

    def step(name, *args, **kwargs):
        outputs = as_tuple(op(name)(*args, **kwargs))
        after_each()
        results.extend(outputs)
        return outputs

    steps(step, *inputs)
    return results


@pytest.mark.parametrize("steps", [inference_steps, reducing_and_backward_steps])
@pytest.mark.parametrize("tokens", [4, 16384])
@pytest.mark.parametrize("captured", [False, True], ids=["queued", "captured"])
def test_dependent_ops_back_to_back(steps, tokens, captured):
    # With programmatic dependent launch, a kernel starts while the one before it is still running.
    x, weight = torch.randn(4 * tokens, WIDTH, dtype=BF16, device="cuda"), randn(WIDTH, BF16, "cuda")
    positions = torch.arange(tokens, device="cuda")
    chain(steps, x, weight, positions)
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = chain(steps, x, weight, positions)
    for _ in range(3):
        x.normal_()  # or an early read could find the right values left in memory
        if captured:
            graph.replay()
        else:
            hold_the_stream()
            results = chain(steps, x, weight, positions)
        torch.cuda.synchronize()
        assert results[-1].isfinite().all() and results[-1].any()
        assert_same_bits(results, chain(steps, x, weight, positions, after_each=torch.cuda.synchronize))


def launched_kernels(name, calls, tmp_path):
    for call in calls:
        run(name, *call)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            run(name, *call)
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    return [event["name"] for event in events if event.get("cat") in ("kernel", "gpu_memcpy")]


@pytest.mark.parametrize("name", ["nvfp4_linear", "mxfp4_linear", "fp8_weight_linear", "fused_linear", *SPLITTING_OPS])
def test_an_op_of_a_decoding_step_launches_only_our_kernels(name, tmp_path):
    launched = launched_kernels(name, [make_inputs(name, "cuda")], tmp_path)
    assert launched and [kernel for kernel in launched if "blockops" not in kernel] == []


@pytest.mark.parametrize("name", KERNEL_OPS + BACKWARD_OPS)
def test_launches_our_kernel_and_nothing_else(name, tmp_path):
    layouts = (dense, sliced, permuted) if name in CORE_OPS else (dense,)
    calls = [make_inputs(name, "cuda", layout=layout) for layout in layouts]
    calls.append(make_inputs(name, "cuda", shape_for(name, MANY_ROWS)))
    launched = launched_kernels(name, calls, tmp_path)
    assert [kernel for kernel in launched if "blockops" not in kernel] == []
    # A reduction over all rows may take a second pass, and q's and k's weights have one each.
    passes = {"nvfp4_global_scale": 2, "_rms_norm_backward": 2, "_qk_norm_rope_backward": 3}.get(name, 1)
    passes += name.endswith("norm_fp8_dual")  # the transpose's
    assert len(calls) <= len(launched) <= len(calls) * passes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("name", OPS + BACKWARD_OPS)
def test_runs_on_the_tensors_own_device(name):
    args, kwargs = make_inputs(name, "cuda:0")
    moved = map_tensors(lambda t: t.to("cuda:1"), args)
    expected = snapshot(run(name, args, kwargs))
    assert_same_bits(verify(name, moved, kwargs), expected)
    assert torch.cuda.current_device() == 0
