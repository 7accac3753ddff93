"""Under torch.compile. Inductor is slow to start, so it runs only where its own passes are the subject."""

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from op_inputs import (
    FUSED_DUALS,
    HEAD_OPS,
    MUTATED,
    NVFP4_QUANTIZERS,
    ROPES,
    TRANSPOSING,
    WIDTH,
    make_inputs,
    shape_for,
)
from samples import CORE_OPS, OPS, SAMPLES
from tensors import BF16, FP32, dense, lay_out, map_tensors, randn
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend, EagerAndRecordGraphs
from verify import as_tuple, assert_same_bits, op, run

import torch_blockops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # The caches on disk do not notice a change to an op's fake or backward function.
    with (
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def assert_compiled_call_equals_eager(compiled, name, args, kwargs):
    expected = run(name, lay_out(dense, args), kwargs)
    outputs = as_tuple(compiled(*args, **kwargs))
    assert_same_bits((*outputs, *(args[i] for i in MUTATED.get(name, ()))), expected)


@pytest.mark.parametrize("name", OPS)
def test_typed_function_traces_to_its_op_alone(name):
    backend = EagerAndRecordGraphs()
    compiled = torch.compile(getattr(torch_blockops, name), backend=backend, fullgraph=True)
    assert_compiled_call_equals_eager(compiled, name, *make_inputs(name, "cpu"))
    (graph,) = backend.graphs
    targets = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
    assert [t.removesuffix(".default") for t in targets if "getitem" not in t] == [f"blockops.{name}"]


@pytest.mark.parametrize(
    "name, options",
    [pytest.param(name, {}, id=name) for name in CORE_OPS]
    + [
        pytest.param(name, options, id="-".join([name, *options.values()]))
        for names, options in [
            (
                [*NVFP4_QUANTIZERS, "dequantize_nvfp4", "quantize_mxfp8", "dequantize_mxfp4"],
                {"scale_layout": "swizzled"},
            ),
            (["swiglu_fp8", "quantize_fp8_dual", "dequantize_fp8", "fp8_linear"], {"scale_layout": "column"}),
            (["quantize_fp8"], {"block": "128x128", "scale_layout": "column"}),
            (["quantize_fp8_dual"], {"block": "128x128", "scale_format": "ue8m0"}),
        ]
        for name in names
    ],
)
def test_the_number_of_rows_causes_no_recompile(name, options, device):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(getattr(torch_blockops, name), backend=backend, fullgraph=True, dynamic=True)
    counts = []
    # The first count equals no other size, or Dynamo would tie the two together.
    for rows in (7, 2, 3, 16, 127, 128, 129, 256, 257, 300):
        assert_compiled_call_equals_eager(compiled, name, *make_inputs(name, device, shape_for(name, rows), **options))
        counts.append(backend.frame_count)
    # Where blocks span rows, the scales have a dimension of size 1 up to 128 rows: one of Dynamo's own cases.
    spans_rows = name in TRANSPOSING + FUSED_DUALS or options.get("block") == "128x128"
    assert 0 < counts[0] == counts[5] <= counts[6] == counts[-1] <= counts[0] + spans_rows


@pytest.mark.parametrize("name", [*ROPES, "qk_norm_rope"])
@pytest.mark.parametrize("flat", [False, True])
def test_batch_and_length_cause_no_recompile_of_rope(name, flat):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(getattr(torch_blockops, name), backend=backend, fullgraph=True, dynamic=True)
    counts = []
    for batch, length in [(3, 7), (3, 3), (5, 2), (2, 4), (2, 300)]:
        (*args, positions), kwargs = make_inputs(name, "cpu", (batch, 4, length, WIDTH))
        assert_compiled_call_equals_eager(
            compiled, name, (*args, dense(positions.flatten()) if flat else positions), kwargs
        )
        counts.append(backend.frame_count)
    assert counts[-1] == counts[0] > 0


@pytest.mark.parametrize("name", CORE_OPS)
def test_empty(name, device):
    compiled = torch.compile(getattr(torch_blockops, name), backend="aot_eager", fullgraph=True)
    shape = (3, 4, 0, WIDTH) if name in HEAD_OPS else shape_for(name, 0) if name.startswith("decode_") else (3, 0, 2560)
    assert_compiled_call_equals_eager(compiled, name, *make_inputs(name, device, shape))


@pytest.mark.parametrize("rows", [0, 3])
def test_backward(rows, device):
    def layer(x, residual, weight, g):
        *_, h = torch_blockops.fused_add_rms_norm_nvfp4(x, residual, weight, g)
        y, h = torch_blockops.fused_add_rms_norm(x, h, weight)
        return torch_blockops.rms_norm(torch_blockops.swiglu(y, h), weight)

    (*inputs, g), _ = make_inputs("fused_add_rms_norm_nvfp4", device, (3, rows, WIDTH), FP32)
    inputs = map_tensors(torch.Tensor.requires_grad_, inputs)
    grad = randn((3, rows, WIDTH), FP32, device)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    expected = torch.autograd.grad(layer(*inputs, g), inputs, grad)
    torch.testing.assert_close(torch.autograd.grad(compiled(*inputs, g), inputs, grad), expected)


@pytest.mark.parametrize(
    "name, backward, learned",
    [
        ("rms_norm", "_rms_norm_backward", 2),
        ("fused_add_rms_norm", "_rms_norm_backward", 3),
        ("swiglu", "_swiglu_backward", 2),
        ("lp_normalize", "_lp_normalize_backward", 1),
        ("apply_rope", "_apply_rope_backward", 2),
        ("apply_rope_table", "_apply_rope_table_backward", 2),
        ("qk_norm_rope", "_qk_norm_rope_backward", 4),
    ],
)
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_one_backward_graph_of_the_backward_op_alone_serves_any_rows(name, backward, learned, device):
    backend = AotEagerAndRecordGraphs()
    compiled = torch.compile(getattr(torch_blockops, name), backend=backend, fullgraph=True, dynamic=True)
    for rows in (7, 300):
        args, kwargs = make_inputs(name, device, shape_for(name, rows))
        inputs = [t.requires_grad_() for t in args[:learned]]
        eager = run(name, args, kwargs)
        grads = [randn(t.shape, BF16, device) for t in eager]
        expected = torch.autograd.grad(eager, inputs, grads)
        assert_same_bits(torch.autograd.grad(compiled(*args, **kwargs), inputs, grads), expected)
    (graph,) = backend.bw_graphs
    targets = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
    assert [t for t in targets if "getitem" not in t] == [f"blockops.{backward}.default"]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_fused_linear_has_the_gradients_of_its_parts(plain, backend, device):
    args, kwargs = make_inputs("fused_linear", device, dtype=FP32, plain=plain)
    x, weights, scales, global_scales, biases, norm_weight, residual = args
    function = torch_blockops.fused_linear
    function = torch.compile(function, backend=backend, fullgraph=True) if backend else function

    def parts():
        rows = torch_blockops.rms_norm(x, norm_weight)
        product = torch.nn.functional.linear if plain else torch_blockops.nvfp4_linear
        matrices = zip(*filter(None, (weights, scales, global_scales, biases)), strict=True)
        return torch_blockops.swiglu(*(product(rows, *matrix) for matrix in matrices)) + residual

    grad = randn(residual.shape, FP32, device)
    # At first only a tensor inside a list requires grad.
    for learned in ([biases[1]], [x, *biases, norm_weight, residual, *(weights if plain else ())]):
        map_tensors(torch.Tensor.requires_grad_, learned)
        expected = torch.autograd.grad(parts(), learned, grad)
        torch.testing.assert_close(torch.autograd.grad(function(*args, **kwargs), learned, grad), expected)


def test_norm_global_scale_traces_without_a_break():
    weight = randn(WIDTH)
    compiled = torch.compile(torch_blockops.norm_global_scale, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(weight, weight_offset=1.0), torch_blockops.norm_global_scale(weight, weight_offset=1.0))


def test_a_bad_argument_is_reported_while_tracing():
    compiled = torch.compile(torch_blockops.rms_norm, backend="aot_eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=r"blockops\.rms_norm: .*weight"):
        compiled(torch.ones(2, 8), torch.ones(7))


def assert_inductor_equals_eager(function, args):
    copies = lay_out(torch.clone, args)
    expected = function(*copies)
    results = torch.compile(function, fullgraph=True)(*args)
    assert_same_bits(results, expected)
    assert [t.stride() for t in results] == [t.stride() for t in expected]
    assert_same_bits(args, copies)


def test_inductor_keeps_the_inplace_add_off_its_other_input(device):
    def function(x, residual, weight):
        copy = x.clone()
        first = torch_blockops.fused_add_rms_norm_inplace(x, copy, weight)
        return first, copy, torch_blockops.fused_add_rms_norm_inplace(first, residual, weight)

    assert_inductor_equals_eager(function, make_inputs("fused_add_rms_norm", device)[0])


@pytest.mark.parametrize("name", [name for name in ROPES if name in MUTATED])
def test_inductor_with_inplace_rope_on_qkv_slices(name, device):
    (_, _, *rest), kwargs = make_inputs(name, device)

    def function(qkv, *rest):
        doubled = qkv * 2
        for projection in (qkv, doubled):
            q, k, _ = projection.view(2, 3, 8, WIDTH).transpose(1, 2).split([4, 2, 2], 1)
            op(name)(q, k, *rest, **kwargs)
        return (doubled,)

    assert_inductor_equals_eager(function, (randn((2, 3, 8 * WIDTH), BF16, device), *rest))


def test_inductor_with_transposed_inputs_and_scales_between_ops(device):
    def function(q, k, positions, weight, g):
        q, k = torch_blockops.apply_rope((q * 2).transpose(1, 2), k.transpose(1, 2), positions)
        data, scales = torch_blockops.rms_norm_nvfp4(q, weight, g, scale_layout="swizzled")
        decoded = torch_blockops.dequantize_nvfp4(data, scales, g, scale_layout="swizzled")
        return q, k * 2, scales, decoded, *torch_blockops.quantize_nvfp4(k, torch_blockops.nvfp4_global_scale(k))

    q, k = randn((2, 3, 4, WIDTH), BF16, device), randn((2, 3, 2, WIDTH), BF16, device)
    positions = torch.randint(0, 50, (2, 3)).to(device)
    weight = randn(WIDTH, BF16, device)
    assert_inductor_equals_eager(function, (q, k, positions, weight, torch_blockops.norm_global_scale(weight)))


def test_inductor_with_column_scales_returned_and_between_ops(device):
    def function(x, weight):
        data, scales = torch_blockops.quantize_fp8(x * 2, scale_layout="column")
        decoded = torch_blockops.dequantize_fp8(data, scales, scale_layout="column")
        tiles = torch_blockops.quantize_fp8(weight.T, block="128x128", scale_layout="column")
        both = torch_blockops.quantize_fp8_dual(decoded, scale_layout="column", scale_format="ue8m0")
        return scales, scales * 2, decoded, tiles[1], torch_blockops.fp8_linear(data, scales, *tiles), *both

    assert_inductor_equals_eager(function, (randn((5, 256), BF16, device), randn((256, 144), BF16, device)))


def test_inductor_with_e8m0_scales_between_ops(device):
    def function(x, weight):
        data, scales = torch_blockops.rms_norm_mxfp4(x * 2, weight, scale_layout="swizzled")
        y = torch_blockops.dequantize_mxfp4(data, scales, scale_layout="swizzled")
        y = torch_blockops.dequantize_mxfp8(*torch_blockops.quantize_mxfp8(y * 2))
        return scales, torch_blockops.dequantize_block_scaled(*torch_blockops.quantize_block_scaled(y.T), y.shape)

    assert_inductor_equals_eager(function, make_inputs("rms_norm", device, (5, 256))[0])


def test_inductor_with_a_decoding_step(device):
    (_, _, _, *attention), kwargs = make_inputs("decode_attention", device)
    x, *projection = make_inputs("fused_linear", device, outputs=(512, 256, 256), activation=None, residual=False)[0]

    def function(x, projection, attention, noise):
        qkv = torch_blockops.fused_linear(x * 2, *projection)
        q, k, v = qkv.view(2, 3, 8, WIDTH).transpose(1, 2).split([4, 2, 2], 1)
        y = torch_blockops.decode_attention(q, k, v, *attention, **kwargs)
        return y, attention[0] * 2, torch_blockops.sample_tokens(y.flatten(2)[:, -1], noise, top_k=9)

    assert_inductor_equals_eager(function, (x, projection, attention, torch.rand(2, 4 * WIDTH).to(device)))


@pytest.mark.gpu
def test_cold_first_call_under_reduce_overhead():
    def function(x, residual, weight):
        y, h = torch_blockops.fused_add_rms_norm(x, residual, weight)
        g = torch_blockops.nvfp4_global_scale(y)
        return h, *torch_blockops.swiglu_nvfp4(y, h, g, scale_layout="swizzled")

    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # warm-up, capture and two replays
        args, _ = make_inputs("fused_add_rms_norm", "cuda", (5, 208))  # a width that no other test loads
        torch.compiler.cudagraph_mark_step_begin()
        results = [t.cpu() for t in compiled(*args)]
        assert_same_bits(results, function(*args))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_dynamo_stays_out_of_an_op_whose_caller_it_skips(device):
    def skipped(x):
        for _ in range(2):
            x = torch.ops.blockops.rms_norm(x)
            torch._dynamo.graph_break()
        return x

    graphs = []
    torch.compile(skipped, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(2, 128).to(device))
    assert not [node for graph in graphs for node in graph.graph.nodes if "rsqrt" in str(node.target)]


def test_inductor_knows_every_op_before_it_meets_one():
    # On first meeting an op deep in a graph, PyTorch 2.11 takes time that doubles with each layer before it.
    from torch._inductor import graph, lowering

    usual = lowering.tag_to_layout_constraint(graph.get_layout_constraint_tag(op("rms_norm"), with_default=True))
    for name in SAMPLES:
        assert op(name) in lowering.lowerings
        assert lowering.maybe_layout_constraints(op(name)) is usual
