import pytest
import torch
from op_inputs import COMPUTED_ROPES, MUTATED, ROPES, TABLE_ROPES, WIDTH, make_inputs
from tensors import BF16, FP16, FP32, FP64, dense, map_tensors, misaligned, randn
from verify import assert_accurate, assert_same_bits, run, snapshot, verify

import torch_blockops

PURE = [name for name in ROPES if name not in MUTATED]


def with_positions(name, args, positions):
    index = 2 if name in COMPUTED_ROPES else 4
    return (*args[:index], positions, *args[index + 1 :])


@pytest.mark.parametrize("interleaved, expected", [(True, [-2, 1, -3, -4, 5]), (False, [-3, -2, 1, -4, 5])])
def test_worked_example(interleaved, expected, device):
    q = torch.tensor([[[1.0, 2.0, 3.0, 4.0, 5.0]]], device=device)
    # Pair 0 turns by a quarter and pair 1 by a half.
    cos, sin = torch.tensor([[0.0, -1.0]], device=device), torch.tensor([[1.0, 0.0]], device=device)
    results = torch_blockops.apply_rope_table(q, q, cos, sin, interleaved=interleaved)
    assert [t.flatten().tolist() for t in results] == [expected, expected]


def test_matches_the_hugging_face_formula(device):
    q, k = randn((2, 4, 3, WIDTH), FP32, device), randn((2, 2, 3, WIDTH), FP32, device)
    angles = randn((2, 3, WIDTH // 2), FP32, device).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    results = torch_blockops.apply_rope_table(q, k, cos[..., : WIDTH // 2], sin[..., : WIDTH // 2], interleaved=False)
    for result, x in zip(results, (q.double(), k.double()), strict=True):
        first, second = x.chunk(2, -1)
        direct, crossed = x * cos[:, None], torch.cat([-second, first], -1) * sin[:, None]
        assert_accurate(result, direct + crossed, operands=(direct.abs() + crossed.abs()).cpu())


@pytest.mark.parametrize("name", PURE)
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("shape, k_heads", [((2, 3, 5, 2), 1), ((7, 1, 72), 5), ((2, 32, 515, 64), 8)])
def test_shapes(name, interleaved, shape, k_heads, device):
    verify(name, *make_inputs(name, device, shape, k_heads=k_heads, interleaved=interleaved))


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.parametrize("shape", [(2, 3), (1, 3), (3,), (6,)])
def test_forms_of_positions(name, shape, device):
    args, kwargs = make_inputs(name, device)
    positions = torch.randperm(40)[: torch.Size(shape).numel()].view(shape).to(device)
    verify(name, with_positions(name, args, positions), kwargs)


@pytest.mark.parametrize("name", PURE)
def test_expanded_positions(name, device):
    args, kwargs = make_inputs(name, device)
    verify(name, with_positions(name, args, torch.arange(5, 8, device=device).expand(2, 3)), kwargs)


@pytest.mark.parametrize("name", TABLE_ROPES)
@pytest.mark.parametrize(
    "shape, tokens", [((2, 4, 3), (3,)), ((2, 4, 3), (1, 3)), ((2, 4, 3), (2, 3)), ((3, 4, 3), (3,)), ((5, 4), (5,))]
)
def test_forms_of_tables_without_positions(name, shape, tokens, device):
    (q, k, *_), kwargs = make_inputs(name, device, (*shape, WIDTH))
    cos, sin = (randn((*tokens, WIDTH // 2), BF16, device) for _ in range(2))
    verify(name, (q, k, cos, sin), kwargs)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP64])
def test_table_and_frequency_dtypes(dtype, device):
    verify("apply_rope_table", *make_inputs("apply_rope_table", device, table=dtype))
    verify("apply_rope", *make_inputs("apply_rope", device, inv_freq=dtype))


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.parametrize("interleaved", [True, False])
def test_own_positions_and_a_partial_width(name, interleaved, device):
    options = dict(pairs=10) if name in TABLE_ROPES else dict(rotary_dim=20, scale=1.5)
    args, kwargs = make_inputs(name, device, (2, 4, 2, 80), k_heads=1, interleaved=interleaved, **options)
    before = snapshot(args[:2])
    results = verify(name, with_positions(name, args, torch.tensor([[0, 1], [7, 3]], device=device)), kwargs)
    assert_same_bits([t[..., 20:] for t in results], [t[..., 20:] for t in before])


@pytest.mark.parametrize("rotary_dim", [None, 32])
def test_frequencies_set_the_rotary_width(rotary_dim, device):
    verify("apply_rope", *make_inputs("apply_rope", device, inv_freq=FP32, pairs=16, rotary_dim=rotary_dim))


def test_base_and_scale_are_read_on_every_call(device):
    for base, scale in [(10000.0, 1.0), (500000.0, 1.0), (2.5, 0.75)]:
        verify("apply_rope", *make_inputs("apply_rope", device, base=base, scale=scale))


def unit_pairs(tokens, device):
    """Pairs (1, 0), which rotate into (cos, sin)."""
    return torch.tensor([1.0, 0.0], device=device).repeat(tokens, 1, WIDTH // 2)


def test_long_position(device):
    q = unit_pairs(1, device)
    result, _ = torch_blockops.apply_rope(q, q, torch.tensor([131071], device=device))
    assert result[0, 0, :2].tolist() == pytest.approx([-0.81798, -0.57524], abs=1.5e-5)  # 5 decimals given


@pytest.mark.parametrize(
    "base, frequencies", [(10000.0, None), (500000.0, None), (1e6 + 0.1, None), (10000.0, FP32), (10000.0, FP64)]
)
def test_angles_are_accurate_up_to_position_2_to_the_20(base, frequencies, device):
    positions = torch.cat([torch.tensor([0, 1, -1, -4097, 2**20 - 1, 2**20]), torch.randint(0, 2**20, (2000,))])
    inv_freq = frequencies and torch.logspace(0.5, -6, WIDTH // 2, dtype=frequencies).to(device)
    q = unit_pairs(len(positions), device)
    verify("apply_rope", (q, q, positions.to(device), base, inv_freq), {})


@pytest.mark.parametrize("name", ROPES)
def test_slices_of_a_qkv_projection(name, device):
    (_, _, *rest), kwargs = make_inputs(name, device)
    qkv = randn((2, 3, 8, WIDTH), BF16, device)
    q, k, v = qkv.transpose(1, 2).split([4, 2, 2], 1)
    v_before = v.clone()
    expected = run(name, (dense(q), dense(k), *rest), kwargs)
    assert_same_bits(verify(name, (q, k, *rest), kwargs), expected)
    assert_same_bits(v, v_before)


@pytest.mark.parametrize("name", PURE)
def test_outputs_are_dense_in_the_order_of_their_input(name, device):
    (_, k, *rest), kwargs = make_inputs(name, device)
    q = randn((2, 3, 8, WIDTH), BF16, device)[:, :, :4].transpose(1, 2)
    q_out, k_out = verify(name, (q, k, *rest), kwargs)
    assert q_out.transpose(1, 2).is_contiguous()
    assert k_out.is_contiguous()


@pytest.mark.parametrize("name", PURE)
def test_bits_depend_on_the_token_alone(name, device):
    args, kwargs = make_inputs(name, device, (4103, 4, WIDTH), FP32)
    q_out, k_out = run(name, args, kwargs)
    last = map_tensors(lambda t: misaligned(t[-3:]) if len(t) == 4103 else t, args)
    assert_same_bits(run(name, last, kwargs), (q_out[-3:], k_out[-3:]))
    assert_same_bits(run(name, (args[1], args[0], *args[2:]), kwargs), (k_out, q_out))
    assert_same_bits(run(f"{name}_inplace", args, kwargs), (q_out, k_out))


def inputs_with_a_16_row_table(name, device, pairs):
    (q, k, cos, sin, _), kwargs = make_inputs(name, device, pairs=pairs)
    # The rows around the table hold plausible numbers.
    return (q, k, cos[8:24], sin[8:24]), kwargs


OUTSIDE = [16, -1, 2**32, -(2**40)]


@pytest.mark.parametrize("name", TABLE_ROPES)
@pytest.mark.parametrize("position", OUTSIDE)
def test_position_outside_the_table_raises_on_the_cpu(name, position):
    args, kwargs = inputs_with_a_16_row_table(name, "cpu", 64)
    before = snapshot(args)
    with pytest.raises(IndexError, match=rf"^blockops\.{name}: .*position"):
        run(name, (*args, torch.tensor([[0, 15, 3], [1, position, 2]])), kwargs)
    assert_same_bits(args, before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TABLE_ROPES)
@pytest.mark.parametrize("pairs", [64, 16])
def test_position_outside_the_table_gives_nan_on_the_gpu(name, pairs):
    args, kwargs = inputs_with_a_16_row_table(name, "cuda", pairs)
    valid = torch.tensor([[0, 15, 3], [1, 4, 2]], device="cuda")
    expected = run("apply_rope_table", (*args, valid), kwargs)
    for t in expected:
        t[1, :, 1] = torch.nan
    for position in OUTSIDE:
        positions = torch.tensor([[0, 15, 3], [1, position, 2]], device="cuda")
        assert_same_bits(run(name, (dense(args[0]), dense(args[1]), *args[2:], positions), kwargs), expected)
