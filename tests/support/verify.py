"""Runs an op and holds its results to the promised accuracy."""

import functools
import re

import decoding_oracles
import expert_oracles
import faithful_oracle
import format_oracles
import gated_delta_oracle
import oracles
import sweep_oracle
import torch
from op_inputs import FUSED, FUSED_DUALS, HEAD_OPS, MUTATED, NORMALIZERS, NORMS, PACKED_PRODUCTS, POOLS
from tensors import FP32, FP64, map_tensors, tensors_in

import torch_blockops  # noqa: F401  (registers the ops)

RELATIVE_ERROR = {FP32: 1e-6, FP64: 1e-12}
COS_SIN_ERROR = 1e-5
# Hopper's FP8 tensor cores truncate the terms of a block's sum to about 14 bits.
FP8_ACCUMULATOR_ERROR = 2.0**-10
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def op(name):
    return getattr(torch.ops.blockops, name).default


def as_tuple(result):
    return () if result is None else (result,) if isinstance(result, torch.Tensor) else tuple(result)


def run(name, args, kwargs):
    """An op's outputs and then the tensors it overwrote, so that both forms of an op give the same tuple."""
    return (*as_tuple(op(name)(*args, **kwargs)), *(args[i] for i in MUTATED.get(name, ())))


def snapshot(args):
    return map_tensors(lambda t: t.detach().to("cpu", copy=True), args)


def bits(t):
    return t.detach().view(_INTEGERS[t.element_size()])


def assert_same_bits(actual, expected):
    """Tensors or tuples of them. Zeros differ by sign; NaNs wider than a byte all count as one value."""
    for index, (a, e) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        if isinstance(e, list):
            assert_same_bits(a, e)
            continue
        if a is None or not isinstance(e, torch.Tensor):
            assert a == e
            continue
        assert (a.dtype, a.shape) == (e.dtype, e.shape), f"tensor {index}"
        a, e = a.detach(), e.detach().to(a.device)
        wrong = bits(a) != bits(e)
        if a.is_floating_point() and a.element_size() > 1:
            wrong &= ~(a.isnan() & e.isnan())
        _report(wrong, a, e, f"tensor {index} differs")


def assert_accurate(actual, exact, operands=0.0, slack=0.0):
    """Within one ulp (16-bit) or 1e-6 (fp32) of `exact`, or of `operands` where terms cancel."""
    assert actual.shape == exact.shape
    actual, exact, info = actual.detach().cpu(), exact.detach().cpu().double(), torch.finfo(actual.dtype)
    magnitude = exact.abs().clamp(min=operands).clamp(min=info.tiny)
    if actual.dtype in RELATIVE_ERROR:
        bound = magnitude * RELATIVE_ERROR[actual.dtype]
    else:
        bound = magnitude.log2().floor().exp2() * info.eps
    close = ((actual.double() - exact).abs() <= bound + slack) & exact.isfinite()
    right = close | (actual == exact.to(actual.dtype)) | (actual.isnan() & exact.isnan())
    _report(~right, actual, exact, f"{actual.dtype} result is off")


def _report(wrong, actual, expected, what):
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what} in {int(wrong.sum())} of {wrong.numel()} places; "
            f"at {at} got {actual[at].item()!r}, expected {expected[at].item()!r}"
        )


def verify(name, args, kwargs):
    """Runs an op, checks its results and that its other inputs are unchanged, and returns the results."""
    before = snapshot(args)
    results = run(name, args, kwargs)
    changed = [args[i] for i in MUTATED.get(name, ())]
    for arg, old in zip(tensors_in(args), tensors_in(before), strict=True):
        if not any(arg is t for t in changed):
            assert_same_bits(arg, old)
    for index, result in enumerate(results[: len(results) - len(changed)]):
        assert result.device == args[0].device
        assert name in HEAD_OPS or result.is_contiguous() or (index % 2 and kwargs.get("scale_layout") == "column")
    if name in FUSED + FUSED_DUALS:
        _check_fused(name, results, args, kwargs)
    elif name == "rms_norm_add":
        x, residual, *rest = args
        assert_same_bits(results[0], (verify("rms_norm", (x, *rest), kwargs)[0] + residual).contiguous())
    elif name == "qk_norm_rope":
        _check_qk_norm_rope(results, *args, **kwargs)
    elif name == "_qk_norm_rope_backward":
        _check_qk_norm_rope_backward(results, *args, **kwargs)
    else:
        check(name, results, before, kwargs)
    return results


def check(name, results, args, kwargs):
    """Holds an unfused op's results to its oracle. `args` are on the CPU."""
    if name in HEAD_OPS:
        _check_rope(name, results, args, kwargs)
    elif name in _BACKWARD_CHECKS:
        _BACKWARD_CHECKS[name](results, *args, **kwargs)
    elif name in NORMS[1:]:
        y, h = oracles.fused_add_rms_norm(*args, **kwargs)
        assert results[0].dtype == args[0].dtype
        assert_accurate(results[0], y)
        assert_same_bits(results[1], h.to(args[1].dtype))
    elif name == "l2_normalize_faithful" and args[0].dtype != FP64:
        assert_faithful(*results, *args, **kwargs)
    elif name in ("rms_norm", "swiglu", "geglu", *NORMALIZERS, *POOLS):
        assert results[0].dtype == args[0].dtype
        # A mean's terms cancel, but in fp32: a whole 16-bit ulp of them would exceed a long map's mean.
        terms = oracles.global_avg_pool(args[0].abs()).nan_to_num(0, 0) if name == "global_avg_pool" else 0.0
        assert_accurate(results[0], getattr(oracles, name)(*args, **kwargs), slack=_sum_error(args[0]) * terms)
    elif name == "fp8_linear":
        _check_linear(*results, args, **kwargs)
    elif name in PACKED_PRODUCTS:
        _check_packed_linear(name, *results, args, **kwargs)
    elif name == "w4a8_linear":
        _check_w4a8_linear(*results, args, **kwargs)
    elif name == "fused_linear":
        exact, error = decoding_oracles.fused_linear(*args, **kwargs)
        assert results[0].dtype == args[0].dtype
        assert_accurate(*results, exact, slack=error)
    elif name == "decode_attention":
        _check_attention(*results, args, kwargs)
    elif name == "decode_gated_delta":
        _check_gated_delta(*results, args, kwargs)
    elif name == "route_tokens":
        _check_routing(*results, args, kwargs)
    elif name == "experts_mlp":
        exact, error = expert_oracles.experts_mlp(*args, **kwargs)
        assert results[0].dtype == args[0].dtype
        assert_accurate(*results, exact, slack=error)
    elif name == "sweep_fp4":
        sweep_oracle.check(results, *args, **kwargs)
    elif name == "sample_tokens":
        assert_same_bits(results, decoding_oracles.sample_tokens(*args, **kwargs))
    else:
        _check_format(results, getattr(format_oracles, name)(*args, **kwargs), kwargs)


def _sum_error(x):
    return RELATIVE_ERROR[torch.promote_types(x.dtype, FP32)]


def assert_faithful(y, x, dim=-1, checked=1024):
    """Fractions are slow, so they check vectors of about `checked` values in all. The CPU's bits check the rest."""
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    if y.is_cuda:
        assert_same_bits(bits(y), bits(op("l2_normalize_faithful")(x, dim)))
    if x.numel() and checked:
        x, y = (t.movedim(dim, -1).reshape(-1, t.shape[dim]) for t in (x, y.cpu()))
        picks = torch.linspace(len(x) - 1, 0, int(min(len(x), 1 + checked / x.shape[1])), dtype=FP64).round().long()
        expected = [faithful_oracle.normalize(row, x.dtype) for row in x[picks].tolist()]
        assert_same_bits(y[picks], torch.tensor(expected, dtype=FP64).to(x.dtype))


def assert_allocates_no_copy(name, args, kwargs):
    run(name, args, kwargs)
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    results = run(name, args, kwargs)
    allocated = torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    outputs = sum(t.nbytes for t in results[: len(results) - len(MUTATED.get(name, ()))])
    assert outputs <= allocated < outputs + args[0].nbytes // 2


def _check_rope(name, results, args, kwargs):
    computed = "table" not in name
    cos, sin, interleaved = (oracles.computed_cos_sin if computed else oracles.table_cos_sin)(*args, **kwargs)
    width, sin = 2 * cos.shape[-1], -sin if name.endswith("backward") else sin
    for result, x in zip(results, args[:2], strict=True):
        assert result.dtype == x.dtype
        assert_same_bits(result[..., width:], x[..., width:])
        x = x[..., :width]
        operands = _sum_of_terms(x, cos.abs(), sin.abs(), interleaved)
        error = torch.full_like(cos, COS_SIN_ERROR if computed and x.dtype != FP64 else 0.0)
        slack = _sum_of_terms(x, error, error, interleaved)
        assert_accurate(result[..., :width], oracles.rotate(x, cos, sin, interleaved), operands, slack)


def _sum_of_terms(x, cos, sin, interleaved):
    first, second = oracles.pair_indices(cos.shape[-1], interleaved)
    total = x.double().abs()
    u, v = total[..., first], total[..., second]
    total[..., first], total[..., second] = u * cos + v * sin, u * sin + v * cos
    return total


def _check_qk_norm_rope(results, q, k, q_weight, k_weight, *angles, interleaved, **norm):
    normalized = [verify("rms_norm", pair, norm)[0] for pair in [(q, q_weight), (k, k_weight)]]
    assert_same_bits(results, verify("apply_rope_table", (*normalized, *angles), dict(interleaved=interleaved)))


def _check_qk_norm_rope_backward(results, grad_q, grad_k, q, k, q_weight, k_weight, *angles, interleaved, **norm):
    turned = verify("_apply_rope_table_backward", (grad_q, grad_k, *angles), dict(interleaved=interleaved))
    for i, inputs in enumerate([(q, q_weight), (k, k_weight)]):
        _check_norm_backward(results[i::2], *snapshot([turned[i], *inputs]), None, **norm)


def _exact_gradients(oracle, grad, *inputs, **options):
    leaves = [t.detach().double().requires_grad_() for t in inputs]
    return torch.autograd.grad(oracle(*leaves, **options), leaves, grad.double())


def _assert_gradient(actual, exact, of, terms, x):
    """Its terms may cancel, but in the precision in which x is summed."""
    assert actual.dtype == of.dtype
    assert_accurate(actual, exact, slack=_sum_error(x) * terms)


def _check_norm_backward(results, grad_y, x, weight, grad_h, eps, weight_offset, weight_needs_grad=True):
    inputs, factor = ((x,), 1) if weight is None else ((x, weight), weight.double() + weight_offset)
    exact = _exact_gradients(oracles.rms_norm, grad_y, *inputs, eps=eps, weight_offset=weight_offset)
    rms, grad_h = (x.double().square().mean(-1, keepdim=True) + eps).sqrt(), 0 if grad_h is None else grad_h
    terms = (grad_y.double() * factor).abs().amax(-1, keepdim=True) / rms + abs(grad_h)
    _assert_gradient(results[0], exact[0] + grad_h, x, terms, x)
    if weight is not None and weight_needs_grad:
        _assert_gradient(results[1], exact[1], weight, (x / rms * grad_y).abs().sum_to_size(weight.shape), x)
    else:
        assert results[1].shape == (0,)


def _check_gated_backward(oracle, results, grad_y, gate, up):
    exact = _exact_gradients(oracle, grad_y, gate, up)
    sigmoid = (oracle(gate, torch.ones_like(up)) / gate).nan_to_num(0.5)
    _assert_gradient(results[0], exact[0], gate, (sigmoid * grad_y * up).abs(), gate)
    _assert_gradient(results[1], exact[1], up, 0.0, up)


def _check_lp_backward(results, grad_y, x, p, dim, eps):
    (exact,) = _exact_gradients(oracles.lp_normalize, grad_y, x, p=p, dim=dim, eps=eps)
    terms = grad_y.abs().amax(dim, keepdim=True) / x.double().norm(p, dim, keepdim=True).clamp(min=eps)
    _assert_gradient(*results, exact, x, terms.nan_to_num(0, 0), x)


def _check_softmax_statistics(results, x):
    assert torch.equal(results[0].cpu().double(), x.double().amax(-1, keepdim=True))
    assert_accurate(results[1], 1 / x.double().softmax(-1).amax(-1, keepdim=True))


def _check_cross_entropy_backward(results, x, grad, labels, maxima, sums):
    shares, hits = (x.double() - maxima).exp() / sums, torch.nn.functional.one_hot(labels[..., 0], x.shape[-1])
    # The exponent is rounded, by more the larger it is.
    slack = torch.finfo(sums.dtype).eps * (2 + (x - maxima).abs()) * (shares + hits) * grad.abs()
    assert results[0].dtype == x.dtype
    assert_accurate(*results, (shares - hits) * grad, slack=slack)


_BACKWARD_CHECKS = {
    "_softmax_statistics": _check_softmax_statistics,
    "_cross_entropy_backward": _check_cross_entropy_backward,
    "_cross_entropy_backward_inplace": _check_cross_entropy_backward,
    "_rms_norm_backward": _check_norm_backward,
    "_swiglu_backward": functools.partial(_check_gated_backward, oracles.swiglu),
    "_geglu_backward": functools.partial(_check_gated_backward, oracles.geglu),
    "_lp_normalize_backward": _check_lp_backward,
}


def split_fused(name, args, kwargs):
    """A fused call as its producer's `(name, args, kwargs)` and the quantizer's, less its first argument."""
    producer, format = re.fullmatch(r"(.*norm|swiglu)_(.*)", name).groups()
    count = len(args) - (format == "nvfp4")
    own = {key: value for key, value in kwargs.items() if key in ("eps", "weight_offset")}
    options = {key.removeprefix("amax_"): value for key, value in kwargs.items() if key not in own}
    return (producer, args[:count], own), (f"quantize_{format}", args[count:], options)


def _check_fused(name, results, args, kwargs):
    producer, (quantizer, rest, options) = split_fused(name, args, kwargs)
    y, *h = verify(*producer)
    _check_format(results, (*getattr(format_oracles, quantizer)(y.cpu(), *rest, **options), *h), kwargs)


def _check_format(results, expected, kwargs):
    assert_same_bits(results, expected)
    for scales, wanted in zip(results[1::2], as_tuple(expected)[1::2], strict=True):
        assert_same_bits(bits(scales), bits(wanted))  # a NaN scale has fixed bits
        if kwargs.get("scale_layout") == "column" and wanted.numel():
            assert _strides(scales) == _strides(wanted)
            assert_same_bits(_storage(scales), _storage(wanted))


def _strides(t):
    return [stride for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1]


def _storage(t):
    return torch.empty(0, dtype=torch.int32, device=t.device).set_(t.untyped_storage())


def _check_linear(result, args, dtype=None, **kwargs):
    exact, magnitudes = format_oracles.fp8_linear(*args, **kwargs)
    assert result.dtype == (dtype or torch.bfloat16)
    error = FP8_ACCUMULATOR_ERROR if result.is_cuda else RELATIVE_ERROR[FP32]
    assert_accurate(result, exact, slack=error * magnitudes)


def _check_w4a8_linear(result, args, dtype=None, **kwargs):
    exact, peak, truncations = format_oracles.w4a8_linear(*args, **kwargs)
    assert result.dtype == (dtype or torch.bfloat16)
    is_hopper = result.is_cuda and torch.cuda.get_device_capability()[0] == 9
    on_fp8_cores = is_hopper and result.itemsize == 2 and args[0].shape[-1] % 64 == 0
    # Those keep 13 bits below the leading one of an addition's largest operand.
    assert_accurate(result, exact, slack=peak * (2.0**-13 * truncations if on_fp8_cores else RELATIVE_ERROR[FP32]))


def _check_gated_delta(y, history, state, args, kwargs):
    *inexact, expected_history = gated_delta_oracle.decode_gated_delta(*args, **kwargs)
    assert (y.dtype, state.dtype) == (args[0].dtype, args[5].dtype)
    for result, (exact, terms) in zip((y, state), inexact, strict=True):
        # The convolution, the norms, the decay and the sums each round in fp32.
        assert_accurate(result, exact, slack=4 * _sum_error(args[0]) * terms)
    assert_same_bits(history, expected_history)


def _check_routing(weights, indices, args, kwargs):
    assert (weights.dtype, indices.dtype) == (kwargs.get("dtype") or args[0].dtype, torch.int64)
    expert_oracles.assert_best_picks(indices.cpu(), *args, **kwargs)
    exact, logits = expert_oracles.routing_weights(indices.cpu(), *args, **kwargs), args[0].double()
    # An exponent is rounded, by more the larger it is.
    distances = (logits.amax(-1, keepdim=True) - logits.gather(-1, indices.cpu())).nan_to_num(0, 0, 0)
    assert_accurate(
        weights, exact, slack=torch.finfo(torch.promote_types(weights.dtype, FP32)).eps * distances * exact.abs()
    )


def _check_attention(y, keys, values, args, kwargs):
    *inexact, expected_values = decoding_oracles.decode_attention(keys.cpu(), *args, **kwargs)
    for result, (exact, error) in zip((y, keys), inexact, strict=True):
        assert result.dtype == args[0].dtype
        assert_accurate(result, exact, slack=error)
    assert_same_bits(values, expected_values)


def _kernel_takes(name, args):
    from cute_kernels import gemm

    x, data, scales, *rest = map_tensors(torch.Tensor.cuda, args)
    global_scale, bias = (*rest, None)[:2] if name == "nvfp4_linear" else (None, *rest, None)[:2]
    return gemm.takes(x, [(data, scales, global_scale, bias)])


def _check_packed_linear(name, result, args, **options):
    (exact, magnitudes), x = getattr(format_oracles, name)(*args, **options), args[0]
    assert result.dtype == x.dtype
    error = _sum_error(x)
    if result.is_cuda and x.itemsize == 2 and result.numel() * x.numel() and not _kernel_takes(name, args):
        # cuBLAS gets the weight and the bias rounded to x's dtype.
        error += torch.finfo(x.dtype).eps / 2
    assert_accurate(result, exact, slack=error * magnitudes)
