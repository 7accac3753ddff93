"""`experts_mlp` against fp64. Each format, dtype, pair of widths, activation and range of tokens costs compiles."""

import math

import expert_oracles
import pytest
import torch
from op_inputs import make_inputs
from tensors import BF16, FP16, FP32, FP64, map_tensors, tensors_in
from verify import assert_accurate, assert_same_bits, snapshot, verify

import torch_blockops as ops

EXPERTS = 16
CLAMPED = dict(activation="clamped_swiglu", alpha=1.702, limit=2.0)
# By name: the hidden size, the dtype and the options. No width is a whole number of tiles or stages.
KINDS = {
    "nvfp4": (320, BF16, dict(inner=192, bias=None, inverse_global_scale=True)),
    "mxfp4": (192, BF16, dict(inner=320, format="mxfp4", **CLAMPED)),
    "fp8": (320, FP16, dict(inner=192, format="fp8", bias=FP32, activation="geglu", index=torch.int32)),
    "plain": (192, BF16, dict(inner=64, format="plain", bias=None)),
}
OTHER_KINDS = {
    "fp8-by-channel": (192, BF16, dict(inner=128, format="fp8", scaled_by="channel", bias=None)),
    "fp8-one-block": (128, BF16, dict(inner=128, format="fp8", bias=None)),
    "nvfp4-aligned": (256, BF16, dict(inner=256)),
    "mxfp4-aligned": (512, BF16, dict(inner=512, format="mxfp4")),
    "nvfp4-fp16": (128, FP16, dict(inner=64)),
    "no-kernel-width": (80, BF16, dict(inner=48)),
    "no-kernel-dtype": (128, FP32, dict(inner=64, format="mxfp4", **CLAMPED)),
    "odd-plain": (13, FP32, dict(inner=7, format="plain", activation="geglu")),
}
# With two picks each, these are unsorted, and then sorted for three sizes of tile.
TOKENS = 2, 37, 301, 1103


def inputs(kind, device, tokens, **changes):
    hidden, dtype, options = (KINDS | OTHER_KINDS)[kind]
    return make_inputs("experts_mlp", device, (tokens, hidden), dtype, **dict(experts=EXPERTS) | options | changes)


def slow(*values):
    return [pytest.param(each, marks=pytest.mark.full) for each in values]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [TOKENS[0], *slow(*TOKENS[1:])])
def test_any_routing(kind, tokens, device):
    """One test, so that the routings share their kernels."""
    args, kwargs = inputs(kind, device, tokens)
    x, indices, weights = args[:3]
    (first,) = verify("experts_mlp", args, kwargs)
    assert_same_bits(ops.experts_mlp(*args, **kwargs), first)

    # A NaN token, whose neighbours keep their bits.
    spoiled = x.clone()
    spoiled[0, 5] = math.nan
    y = ops.experts_mlp(spoiled, *args[1:], **kwargs)
    assert y[0].isnan().all()
    assert_same_bits(y[1:], first[1:])

    # All on the last expert, twice. Then most experts are empty.
    for picks in (torch.full_like(indices, EXPERTS - 1), indices % 3 * 5):
        verify("experts_mlp", (x, picks, *args[2:]), kwargs)

    # Out of range, whatever the weight. An int64 must not be cut to 32 bits.
    absent = torch.tensor([-1, EXPERTS, torch.iinfo(indices.dtype).min, torch.iinfo(indices.dtype).max // 2 + 2])
    is_absent = torch.arange(indices.numel(), device=device).view_as(indices) % 3 != 1
    picks = torch.where(is_absent, absent.to(indices)[indices.long() % 4], indices)
    verify("experts_mlp", (x, picks, weights.masked_fill(is_absent, math.nan), *args[3:]), kwargs)
    assert not ops.experts_mlp(x, torch.full_like(indices, -1), *args[2:], **kwargs).any()


@pytest.mark.parametrize("kind", OTHER_KINDS)
@pytest.mark.parametrize("tokens", [1, *slow(37)])
def test_other_kinds(kind, tokens, device):
    verify("experts_mlp", *inputs(kind, device, tokens))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["nvfp4-aligned", "mxfp4"])
def test_every_tile_of_sorted_rows(kind):
    from cute_kernels.experts.tuning import SORTED

    for picks_an_expert in SORTED:
        verify("experts_mlp", *inputs(kind, "cuda", (picks_an_expert or max(SORTED) + 1) * EXPERTS // 2))


@pytest.mark.gpu
@pytest.mark.parametrize("picks_an_expert", [1, 8, 16, 32, 64, 256])
def test_sanitized_scales_that_come_with_a_tiles_first_stage(picks_an_expert):
    """Each CTA takes several tiles. Rows end inside a stage, where the next row's scales, or the next expert's, lie."""
    count, options = 96, dict(format="mxfp4", experts=2, inner=2112, activation="clamped_swiglu")
    args, kwargs = make_inputs("experts_mlp", "cuda", (picks_an_expert * count // 2, 2368), **options)
    args = with_experts(count, args)
    check_on_the_gpu(args, kwargs)
    clean = ops.experts_mlp(*args, **kwargs)
    args[4][2].view(torch.uint8)[:, ::7, 0] = 0xFF
    is_spoiled = torch.arange(clean.shape[1], device="cuda") % 7 == 0
    y = ops.experts_mlp(*args, **kwargs)
    assert y[:, is_spoiled].isnan().all()
    assert_same_bits(y[:, ~is_spoiled], clean[:, ~is_spoiled])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind, tokens", [("nvfp4", 2), ("mxfp4", 2), ("mxfp4", 37), ("fp8", 301), ("plain", 37), ("nvfp4", 1103)]
)
def test_sanitized(kind, tokens):
    """Small enough for compute-sanitizer."""
    args, kwargs = inputs(kind, "cuda", tokens)
    args[1][0, 0], args[1][-1] = EXPERTS, EXPERTS - 1
    verify("experts_mlp", args, kwargs)


@pytest.mark.parametrize("count", [1023, 1024])
def test_more_experts_than_a_grouped_product_takes(count, device):
    args, kwargs = make_inputs("experts_mlp", device, (count, 16), inner=16, format="plain", bias=None, experts=2)
    x, indices, *others = with_experts(count, args)
    verify("experts_mlp", (x, indices % 3 * (count // 2 - 1), *others), kwargs)


def test_no_tokens_and_no_picks(device):
    verify("experts_mlp", *inputs("mxfp4", device, 0))
    args, kwargs = inputs("mxfp4", device, 3, top_k=0)
    assert torch.equal(ops.experts_mlp(*args, **kwargs), torch.zeros_like(args[0]))


@pytest.mark.parametrize("tokens", TOKENS[:2])
def test_an_expert_that_nobody_picks_may_hold_nan(tokens, device):
    args, kwargs = inputs("plain", device, tokens)
    args[1].clamp_(1, EXPERTS - 2)[0, 0] = EXPERTS
    for weight in args[3]:
        weight[0] = weight[-1] = math.nan
    assert verify("experts_mlp", args, kwargs)[0].isfinite().all()


@pytest.mark.parametrize("tokens, is_interleaved", [(2, False), (37, True)])
def test_gate_and_up_as_parts_of_one_tensor(tokens, is_interleaved, device):
    (*routed, (gate, up, down), _, _, biases), kwargs = inputs("plain", device, tokens, bias=BF16)
    joined = torch.stack(biases[:2], -1).unbind(-1) if is_interleaved else torch.cat(biases[:2], 1).chunk(2, 1)
    args = *routed, [*torch.cat([gate, up], 1).chunk(2, 1), down], [], [], [*joined, biases[2]]
    verify("experts_mlp", args, kwargs)


@pytest.mark.parametrize("kind", ["mxfp4", *slow("nvfp4", "fp8", "plain", "no-kernel-dtype", "odd-plain")])
@pytest.mark.parametrize("tokens", TOKENS[:2])
def test_gradients(kind, tokens, device):
    def results(function, args, dtype=None):
        x, weights, *biases = leaves = [t.to(dtype).detach().requires_grad_() for t in (args[0], args[2], *args[6])]
        y = function(x, args[1], weights, *args[3:6], biases, **kwargs)
        return y, *torch.autograd.grad(y, leaves, grad.to(y))

    args, kwargs = inputs(kind, device, tokens)
    # At the limit the gradient jumps, so that a rounding changes it by any amount.
    kwargs |= dict(limit=100.0) if args[0].itemsize == 2 else {}
    args[1][0, 0], grad = -1, torch.randn_like(args[0])
    exact = results(lambda *args, **kwargs: expert_oracles.experts_mlp(*args, **kwargs)[0], snapshot(args), FP64)
    actual = results(ops.experts_mlp, args)
    for ours, right in zip(actual, exact, strict=True):
        assert (ours.cpu() - right).norm() <= max(2 * torch.finfo(args[0].dtype).eps, 1e-5) * right.norm()
    assert actual[2][0, 0] == 0


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_biass_gradient_counts_thousands_of_picks(dtype, device):
    tokens, weights = 4096, [torch.randn(2, 8, 8, dtype=dtype, device=device)] * 3
    biases = [torch.zeros(2, 8, dtype=dtype, device=device, requires_grad=True) for _ in weights]
    x, indices = torch.randn(tokens, 8, dtype=dtype, device=device), torch.ones(tokens, 1, device=device).long()
    ops.experts_mlp(x, indices, indices.to(dtype), weights, biases=biases).sum().backward()
    assert biases[2].grad.tolist() == [[0] * 8, [tokens] * 8]


def test_gradients_have_the_same_bits_with_several_threads(device):
    weights, threads = [torch.randn(8, 32, 32, device=device)] * 3, torch.get_num_threads()
    x, bias = (torch.randn(rows, 32, device=device, requires_grad=True) for rows in (1024, 8))
    factors, indices = torch.rand(1024, 8, device=device).topk(8)
    y = ops.experts_mlp(x, indices, factors, weights, biases=[bias] * 3).sum()
    try:
        torch.set_num_threads(4)
        first, *others = (torch.autograd.grad(y, (x, bias), retain_graph=True) for _ in range(8))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(*pair) for each in others for pair in zip(each, first, strict=True))


def test_weights_must_be_frozen():
    args, kwargs = inputs("odd-plain", "cpu", 2)
    args[3][2].requires_grad_()
    with pytest.raises(NotImplementedError, match="must be frozen"):
        ops.experts_mlp(*args, **kwargs).sum().backward()


@pytest.mark.full
@pytest.mark.parametrize("transposed", [False, True])
def test_opcheck_of_the_product_that_carries_gradients(transposed, device):
    rows = torch.randn(5, 1, 8, device=device, requires_grad=True)
    stack = torch.randn(3, 8, 8, device=device), None, None
    args, kwargs = (
        (rows, torch.tensor([0, 0, 2, 2, 3], device=device), *stack),
        dict(inverse=False, transposed=transposed),
    )
    assert set(torch.library.opcheck(torch.ops.blockops._stacked_linear.default, args, kwargs).values()) == {"SUCCESS"}


def test_autocast(device):
    args, kwargs = inputs("plain", device, 2)
    with torch.autocast(device, BF16):
        y = ops.experts_mlp(args[0].float(), *args[1:3], [each.float() for each in args[3]], **kwargs)
    assert_same_bits(y, ops.experts_mlp(*args, **kwargs))


@pytest.mark.gpu
@pytest.mark.parametrize("kind, tokens", [("nvfp4", 2), ("mxfp4", 37), ("no-kernel-width", 37)])
def test_one_graph_serves_any_routing(kind, tokens):
    args, kwargs = inputs(kind, "cuda", tokens)
    ops.experts_mlp(*args, **kwargs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.experts_mlp(*args, **kwargs)
    for most in (EXPERTS, 1, 2 * EXPERTS):
        args[0].normal_()
        args[1].random_(most)
        graph.replay()
        exact, error = expert_oracles.experts_mlp(*snapshot(args), **kwargs)
        assert_accurate(y, exact, slack=error)


def decoded_by_our_op(data, scales, global_scale, inverse):
    """The oracle's decoder is slow at real sizes. These ops are held to it elsewhere, and are exact in fp32."""
    if global_scale is None:
        return data.double() if scales is None else ops.dequantize_mxfp4(data, scales, dtype=FP32).double()
    return ops.dequantize_nvfp4(data, scales, torch.ones_like(global_scale), dtype=FP32).double() * global_scale


def check_on_the_gpu(args, kwargs):
    exact, error = expert_oracles.experts_mlp(*args, **kwargs, decode=decoded_by_our_op)
    assert_accurate(ops.experts_mlp(*args, **kwargs), exact, slack=error.cpu())


def with_experts(count, args):
    """Copies of the experts, with the rows of each in another order, and picks among them all."""

    def more(stack):
        bits = stack.view(torch.uint8) if stack.itemsize == 1 else stack
        copies = [bits[at % len(bits)] for at in range(count)]
        return torch.stack([each.roll(at, 0) if each.ndim else each for at, each in enumerate(copies)]).view(
            stack.dtype
        )

    return args[0], torch.randint_like(args[1], count), args[2], *map_tensors(more, args[3:])


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tokens", [1, 16, 128, 1024])
@pytest.mark.parametrize(
    "hidden, count, options",
    [
        pytest.param(2880, 32, dict(inner=2880, top_k=4, format="mxfp4", activation="clamped_swiglu"), id="gpt-oss"),
        pytest.param(2048, 128, dict(inner=768, top_k=8, bias=None), id="qwen3"),
    ],
)
def test_real_sizes(hidden, count, options, tokens):
    options = dict(options)
    top_k = options.pop("top_k")
    args, kwargs = make_inputs("experts_mlp", "cuda", (tokens, hidden), experts=2, **options)
    args = args[0], *(each.repeat(1, top_k // 2) for each in args[1:3]), *args[3:]
    check_on_the_gpu(with_experts(count, args), kwargs)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("tokens", [1, 200])
def test_weights_past_2_to_the_31_bytes(tokens):
    """Also past 2^32, as halves of one tensor. Only the picked experts are filled."""
    count, hidden, inner, picked = 272, 4096, 1024, torch.tensor([0, 127, 128, 255, 256, 271], device="cuda")
    joined = torch.empty(count, 2 * inner, hidden, dtype=BF16, device="cuda")
    down = torch.empty(count, hidden, inner, dtype=BF16, device="cuda")
    for stack in (joined, down):
        stack[picked] = torch.randn(len(picked), *stack.shape[1:], dtype=BF16, device="cuda") / stack.shape[2] ** 0.5
    x, weights = torch.randn(tokens, hidden, dtype=BF16, device="cuda"), torch.rand(tokens, len(picked), device="cuda")
    args = x, picked.repeat(tokens, 1), weights, [*joined.chunk(2, 1), down]
    assert min(each.nbytes for each in tensors_in(args[3:])) > 2**31
    check_on_the_gpu(args, {})
