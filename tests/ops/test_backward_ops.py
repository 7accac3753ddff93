"""The ops that autograd calls, against the fp64 oracles' own gradients."""

import math

import pytest
import torch
from op_inputs import MUTATED, WIDTH, make_inputs, shape_for
from paths import NORM_BACKWARD_PATHS, NORMALIZE_PATHS, QK_NORM_ROPE_PATHS
from samples import BACKWARD_OPS
from tensors import BF16, FP16, FP32, dense, every_other, gapped, lay_out, misaligned, permuted, sliced
from verify import assert_allocates_no_copy, assert_same_bits, run, verify

NORM, LP, QK = "_rms_norm_backward", "_lp_normalize_backward", "_qk_norm_rope_backward"


def paths(name, table, **options):
    label = "-".join([name, *map(str, options.values())])
    return [pytest.param(name, *path[:2], path[2] | options, id=f"{label}-{id}") for id, path in table.items()]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, shape, dtype, options",
    [
        *paths(NORM, NORM_BACKWARD_PATHS),
        *paths(LP, NORMALIZE_PATHS, p=1),
        *paths(LP, NORMALIZE_PATHS, p=2),
        *paths(QK, QK_NORM_ROPE_PATHS),
    ],
)
def test_every_path_is_right_and_repeats_its_bits(name, shape, dtype, options):
    args, kwargs = make_inputs(name, "cuda", shape, dtype, **options)
    first = verify(name, args, kwargs)
    for _ in range(3):
        assert_same_bits(run(name, args, kwargs), first)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("weight", [BF16, FP16, FP32])
@pytest.mark.parametrize("residual", [None, FP32])
def test_norm_with_mixed_dtypes(dtype, weight, residual, device):
    verify(NORM, *make_inputs(NORM, device, dtype=dtype, weight=weight, residual=residual))


@pytest.mark.parametrize("name", BACKWARD_OPS)
@pytest.mark.parametrize("layout", [sliced, misaligned, every_other, permuted, gapped])
def test_every_input_in_a_layout(name, layout, device):
    verify(name, *make_inputs(name, device, layout=layout))


@pytest.mark.parametrize("name", BACKWARD_OPS)
def test_each_input_with_strides_of_its_own(name, device):
    args, kwargs = make_inputs(name, device)
    for i, arg in enumerate(args):
        expanded = () if i in MUTATED.get(name, ()) else (arg[:1].expand_as(arg), arg[..., :1].expand_as(arg))
        for changed in (sliced(arg), permuted(arg), *expanded):
            verify(name, (*args[:i], changed, *args[i + 1 :]), kwargs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BACKWARD_OPS)
def test_slices_of_a_projection_are_read_without_a_copy(name):
    assert_allocates_no_copy(name, *make_inputs(name, "cuda", shape_for(name, 32768), layout=sliced))


@pytest.mark.parametrize("name", [NORM, LP, "_swiglu_backward", QK])
def test_the_gradient_of_a_row_depends_on_that_row_alone(name, device):
    rows = 20000 if device == "cuda" else 300
    args, kwargs = make_inputs(name, device, shape_for(name, rows), FP32)
    args[0][-8] = math.nan
    last = run(name, lay_out(lambda t: dense(t[-7:]) if len(t) == rows else t, args), kwargs)
    assert_same_bits(run(name, args, kwargs)[0][-7:], last[0])


@pytest.mark.parametrize("name", [NORM, LP])
def test_fp16_squares_and_products_do_not_overflow(name, device):
    (grad, x, *rest), kwargs = make_inputs(name, device, dtype=FP16)
    assert verify(name, (grad * 1000, x * 10000, *rest), kwargs)[0].isfinite().all()


@pytest.mark.usefixtures("dirty_allocations")
@pytest.mark.parametrize("name", [NORM, QK])
@pytest.mark.parametrize("rows", [0, 1, 301])
def test_weight_gradients_owe_nothing_to_stale_memory(name, rows, device):
    verify(name, *make_inputs(name, device, shape_for(name, rows)))


@pytest.mark.parametrize("name", [NORM, QK])
def test_rows_past_the_last_add_nothing_when_eps_is_zero(name, device):
    # A row of padding has an infinite 1 / RMS.
    verify(name, *make_inputs(name, device, shape_for(name, 5), eps=0.0))


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("dim", [-1, 0])
def test_lp_norms_of_zero_and_below_eps(p, dim, device):
    (grad, x), _ = make_inputs(LP, device, (8, WIDTH))
    x[1], x[2], x[3, ::2] = 0, x[2] / 1024, 0
    args = [dense(t.movedim(-1, dim)) for t in (grad, x)]
    for eps in (0.0, 0.5):
        (result,) = verify(LP, args, dict(p=p, dim=dim, eps=eps))
        assert torch.equal(result.movedim(dim, -1)[1], grad[1] * (2 if eps else 0))
