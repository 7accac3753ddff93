"""`verify` holds `qk_norm_rope` to the bits of `rms_norm` and then `apply_rope_table`, and those to their oracles."""

import math

import pytest
import torch
from op_inputs import WIDTH, make_inputs
from paths import QK_NORM_ROPE_PATHS
from tensors import BF16, FP16, FP32, FP64, dense, randn
from verify import assert_accurate, assert_same_bits, run, verify

import torch_blockops

NAME = "qk_norm_rope"
BOTH_WAYS = pytest.mark.parametrize("name", [NAME, "_qk_norm_rope_backward"])


def test_worked_example(device):
    q = torch.tensor([[[3.0, -4.0, 0.0, 0.0]]], device=device)  # its RMS is 2.5
    weight = torch.tensor([1.0, 2.0, 3.0, 4.0], device=device)
    # Pair 0 turns by a quarter and pair 1 by a half.
    cos, sin = torch.tensor([[0.0, -1.0]], device=device), torch.tensor([[1.0, 0.0]], device=device)
    results = torch_blockops.qk_norm_rope(q, 7 * q, weight, weight.flip(0), cos, sin, eps=0.0, interleaved=False)
    assert_accurate(torch.cat(results, 1), torch.tensor([[[0, 3.2, 1.2, 0], [0, 4.8, 4.8, 0]]], dtype=FP64))


@pytest.mark.gpu
@pytest.mark.parametrize("path", QK_NORM_ROPE_PATHS)
def test_every_path(path):
    shape, dtype, options = QK_NORM_ROPE_PATHS[path]
    # Another order of summing or of fusing products rarely shows in 16 bits.
    for each in {dtype, FP32}:
        verify(NAME, *make_inputs(NAME, "cuda", shape, each, **options))


@BOTH_WAYS
@pytest.mark.parametrize("shape", [(2, 3), (1, 3), (3,), (6,)])
def test_forms_of_positions(name, shape, device):
    (*args, _), kwargs = make_inputs(name, device)
    verify(name, (*args, torch.randperm(40)[: math.prod(shape)].view(shape).to(device)), kwargs)


@BOTH_WAYS
@pytest.mark.parametrize("tokens", [(3,), (1, 3), (2, 3)])
def test_halves_of_hugging_face_tables(name, tokens, device):
    args, kwargs = make_inputs(name, device)
    cos, sin = (randn((*tokens, WIDTH), BF16, device)[..., : WIDTH // 2] for _ in range(2))
    verify(name, (*args[:-3], cos, sin, None), kwargs)


@BOTH_WAYS
def test_eps_and_offset_are_read_on_every_call(name, device):
    for eps, offset in [(1e-6, 1.0), (0.5, 1.0), (0.0, -0.25)]:
        verify(name, *make_inputs(name, device, weight=FP32, eps=eps, weight_offset=offset))


@BOTH_WAYS
@pytest.mark.usefixtures("dirty_allocations")
@pytest.mark.parametrize("shape, k_heads", [((2, 0, 3, WIDTH), 2), ((2, 4, 3, WIDTH), 0), ((2, 0, 3, WIDTH), 0)])
def test_no_heads(name, shape, k_heads, device):
    verify(name, *make_inputs(name, device, shape, k_heads=k_heads))


def test_slices_of_a_qkv_projection_keep_their_order_in_memory(device):
    (_, _, *rest), kwargs = make_inputs(NAME, device)
    q, k, _ = randn((2, 3, 8, WIDTH), BF16, device).transpose(1, 2).split([4, 2, 2], 1)
    q_out, k_out = verify(NAME, (q, dense(k), *rest), kwargs)
    assert q_out.transpose(1, 2).is_contiguous()
    assert k_out.is_contiguous()


def test_zero_nan_and_huge_heads_leave_the_others_alone(device):
    (q, k, *rest), kwargs = make_inputs(NAME, device, dtype=FP16)
    q[0, 1, 2], q[1, 2, 0, 5], k[1, 1, 1] = 0, math.nan, 60000
    q_out, k_out = verify(NAME, (q, k, *rest), kwargs)
    assert q_out.isnan().sum() == WIDTH
    assert k_out.isfinite().all()


@BOTH_WAYS
@pytest.mark.parametrize("pairs", [64, 16])
@pytest.mark.parametrize("position", [16, -1, 2**32])
def test_position_outside_the_table(name, pairs, position, device):
    (*args, cos, sin, _), kwargs = make_inputs(name, device, pairs=pairs)
    # The rows around the table hold plausible numbers.
    args = *args, cos[8:24], sin[8:24]
    valid, outside = (torch.tensor([[0, 15, 3], [1, each, 2]], device=device) for each in (4, position))
    if device == "cpu":
        with pytest.raises(IndexError, match=rf"^blockops\.{name}: .*position"):
            run(name, (*args, outside), kwargs)
        return
    expected = run(name, (*args, valid), kwargs)[:2]
    for t in expected:
        t[1, :, 1] = math.nan
    assert_same_bits(run(name, (*args, outside), kwargs)[:2], expected)
