import pytest
import torch
import torch.nn.functional as F
from rewriting import Rewriting, assert_agrees, cases, rewritten

# Large enough that a wrong eps shows.
EPS = 0.1
NORM, FUSED = {"rms_norm": 1}, {"fused_add_rms_norm": 1}


def inputs(dtype=torch.float32, device="cpu"):
    """Square, so that a wrong axis has the right shape."""
    return [torch.randn(shape, dtype=dtype, device=device) for shape in ((2, 16, 16), (16,))]


def unit(x, dim=-1, keepdim=True, power=2):
    return x * torch.rsqrt(x.pow(power).mean(dim, keepdim=keepdim) + EPS)


def llama(x, w):
    return w * unit(x.to(torch.float32)).to(x.dtype)


def gemma(x, w):
    return (unit(x.float()) * (1.0 + w.float())).type_as(x)


@cases(
    llama,
    gemma,
    builtin=lambda x, w: F.rms_norm(x, (16,), w, EPS),
    builtin_default_eps=lambda x, w: torch.rms_norm(x * 1e-3, [16], weight=w),
    builtin_then_weight=lambda x, w: F.rms_norm(x.float(), x.shape[-1:], eps=EPS).type_as(x) * w,
    builtin_offset=lambda x, w: F.rms_norm(x, (16,), w + 1, EPS),
    divided=lambda x, w: x / torch.sqrt(EPS + torch.mean(x * x, dim=2, keepdim=True)) * w,
    power=lambda x, w: (x.square().mean([-1], True) + EPS) ** -0.5 * x * w,
    weight_first=lambda x, w: w * x * (1 / (x**2).mean(-1, keepdim=True).add(EPS).sqrt()),
    statistic_in_fp32=lambda x, w: x * torch.rsqrt(x.float().pow(2).mean(-1, True) + EPS).to(x.dtype) * w,
    numpy_keywords=lambda x, w: x * ((x * x).mean(axis=-1, keepdims=True) + EPS).rsqrt() * w,
    unweighted=lambda x, w: unit(x),
    transposed=lambda x, w: llama(x.transpose(0, 1), w).transpose(0, 1).view(-1),
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_is_found(function, dtype, device):
    assert rewritten(function, *inputs(dtype, device)) == NORM


def returns_its_variance(x, w):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + EPS) * w, variance


def returns_its_unit_rows(x, w):
    rows = unit(x)
    return rows * w, rows


def freezes_its_statistic(x, w):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)
    return x * scale * w


def widens_without_grad(x, w):
    with torch.no_grad():
        wide = x.to(torch.float32, copy=True)
    return unit(wide) * w


@cases(
    returns_its_variance,
    returns_its_unit_rows,
    freezes_its_statistic,
    widens_without_grad,
    another_axis=lambda x, w: unit(x, dim=1) * w,
    two_axes=lambda x, w: unit(x, dim=(-1, -2)) * w,
    builtin_two_axes=lambda x, w: F.rms_norm(x, (16, 16), None, EPS),
    no_keepdim=lambda x, w: unit(x[0], keepdim=False) * w,
    fourth_power=lambda x, w: unit(x, power=4) * w,
    subtracted_mean=lambda x, w: unit(x - x.mean(-1, keepdim=True)) * w,
    variance=lambda x, w: x * torch.rsqrt((x - x.mean(-1, True)).pow(2).mean(-1, True) + EPS) * w,
    summed=lambda x, w: x * torch.rsqrt(x.pow(2).sum(-1, True) + EPS) * w,
    eps_outside=lambda x, w: x / (x.pow(2).mean(-1, True).sqrt() + EPS) * w,
    eps_scaled=lambda x, w: x * torch.rsqrt(torch.add(x.pow(2).mean(-1, True), EPS, alpha=3)) * w,
    eps_tensor=lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, True) + w[0].abs()),
    floored=lambda x, w: torch.div(x, (x.pow(2).mean(-1, True) + EPS).sqrt(), rounding_mode="floor"),
    another_tensor=lambda x, w: x.flip(0) * torch.rsqrt(x.pow(2).mean(-1, True) + EPS) * w,
    detached=lambda x, w: x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + EPS) * w,
    weight_by_row=lambda x, w: unit(x) * w[:, None],
    weight_of_one=lambda x, w: unit(x) * w[:1],
    rounded_on_the_way=lambda x, w: unit(x).bfloat16().float() * w,
    in_fp64=lambda x, w: (unit(x.double()) * w).float(),
    columns=lambda x, w: unit(x.mT) * w,
)
def test_a_near_miss_of_a_norm_is_left(function):
    assert rewritten(function, *inputs()) == {}


@cases(
    directly=lambda x: x.mul_(2),
    through_a_view=lambda x: x[0].zero_(),
    by_index=lambda x: x.__setitem__(0, 1.0),
    by_an_op=lambda x: torch.ops.blockops.fused_add_rms_norm_inplace(x.clone(), x),
)
def test_an_input_that_is_written_midway_is_left(function):
    def norm(x, w):
        scale = torch.rsqrt(x.pow(2).mean(-1, True) + EPS)
        function(x)
        return x * scale * w

    with torch.inference_mode():
        assert "rms_norm" not in rewritten(norm, *inputs(), learns=False)


def test_only_one_is_an_offset():
    assert rewritten(lambda x, w: unit(x) * (2 + w), *inputs()) == NORM


def test_a_weight_that_promotes_the_result_is_left():
    assert rewritten(llama, inputs(torch.bfloat16)[0], inputs()[1]) == {}


def test_a_symbolic_eps_is_guarded():
    def norm(x, w, eps):
        return x * torch.rsqrt(x.pow(2).mean(-1, True) + eps) * w

    torch._dynamo.reset()
    backend = Rewriting()
    compiled = torch.compile(norm, backend=backend, dynamic=True, fullgraph=True)
    for eps in (0.1, 3.0, 0.1):
        assert_agrees(lambda *args: compiled(*args, eps), lambda *args: norm(*args, eps), inputs())  # noqa: B023
    assert set(backend.counts) == {"rms_norm"}


def test_a_symbolic_width_is_found_and_an_eps_from_a_size_is_left():
    assert rewritten(lambda x, w: F.rms_norm(x, w.shape, w, EPS), *inputs(), dynamic=True) == NORM
    by_size = lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, True) + 1 / x.shape[0]) * w  # noqa: E731
    assert rewritten(by_size, *inputs(), dynamic=True) == {}


def add_and_norm(x, w, r):
    h = r + x
    return llama(h, w), h


def reads_the_sum_first(x, w, r):
    h = r + x
    return h.sin(), llama(h, w)


@cases(add_and_norm, reads_the_sum_first, sum_unused=lambda x, w, r: gemma(torch.add(x, r), w))
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_add_is_fused(function, dynamic, device):
    x, w = inputs(torch.bfloat16, device)
    assert rewritten(function, x, w, torch.randn_like(x), dynamic=dynamic) == FUSED


def test_an_fp32_residual_is_fused():
    def block(x, w, r):
        h = r + x
        return F.rms_norm(h, (16,), w, EPS).to(x.dtype), h

    assert rewritten(block, inputs(torch.bfloat16)[0], inputs()[1], inputs()[0]) == FUSED


def makes_its_weight_from_the_sum(x, w, r):
    h = x + r
    return llama(h, h.mean((0, 1)))


def adds_without_grad(x, w, r):
    with torch.no_grad():
        h = x + r
    return llama(h, w), h


@cases(
    makes_its_weight_from_the_sum,
    adds_without_grad,
    frozen_sum=lambda x, w, r: add_and_norm(x.detach(), w, r.detach()),
    broadcast=lambda x, w, r: llama(x + r[:1], w),
    bias=lambda x, w, r: llama(x + w, w),
    number=lambda x, w, r: llama(x + 1, w),
    scaled=lambda x, w, r: llama(torch.add(x, r, alpha=2), w),
    subtracted=lambda x, w, r: llama(x - r, w),
    promoted=lambda x, w, r: llama(x.detach().bfloat16() + r, w),
)
def test_a_near_miss_of_an_add_leaves_the_add(function):
    x, w = inputs()
    assert rewritten(function, x, w, torch.randn_like(x)) == NORM
