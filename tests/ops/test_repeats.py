"""What one call leaves behind, such as a remembered plan, must not leak into the next."""

import pytest
from op_inputs import BLOCK_SCALED, FUSED_DUALS, MUTATED, POOLS, ROPES, TRANSPOSING, make_inputs, shape_for
from samples import ALL_SAMPLES, BACKWARD_SAMPLES, PRODUCTS, SMALL_SAMPLES, sample_id
from tensors import lay_out, map_tensors
from verify import assert_same_bits, run, snapshot, verify


@pytest.mark.parametrize("sample", SMALL_SAMPLES + [s for s in BACKWARD_SAMPLES if s.id != "many-rows"], ids=sample_id)
def test_a_second_call_reads_new_values_into_new_outputs(sample, device):
    first = run(sample.op, *sample.make(device))
    kept = snapshot(first)
    second = verify(sample.op, *make_inputs(sample.op, device, **sample.options))
    assert [t.stride() for t in second] == [t.stride() for t in first]
    assert_same_bits(first, kept)


@pytest.mark.parametrize("name", ["fused_add_rms_norm", "fused_add_rms_norm_inplace", "swiglu", "apply_rope_table"])
@pytest.mark.parametrize(
    "rows, order", [(11, [True, False, True]), (13, [False, True, False])], ids=["same", "distinct"]
)
def test_one_tensor_in_two_places_and_then_two_tensors(name, rows, order, device):
    # No other test uses these row counts, so the first call here is the first of its shape.
    for same in order:
        args, kwargs = make_inputs(name, device, shape_for(name, rows))
        at = 2 if name in ROPES else 0
        verify(name, (*args[: at + 1], args[at if same else at + 1], *args[at + 2 :]), kwargs)


@pytest.mark.parametrize("name", MUTATED)
def test_every_inplace_call_bumps_the_version(name, device):
    args, kwargs = make_inputs(name, device)
    for _ in range(3):
        versions = [args[i]._version for i in MUTATED[name]]
        run(name, args, kwargs)
        assert all(args[i]._version > version for i, version in zip(MUTATED[name], versions, strict=True))


SPANNING_ROWS = ["nvfp4_global_scale", *TRANSPOSING, *FUSED_DUALS, *BLOCK_SCALED, *POOLS, *PRODUCTS]


@pytest.mark.parametrize(
    "sample", [s for s in ALL_SAMPLES if s.id == "many-rows" and s.op not in SPANNING_ROWS], ids=sample_id
)
def test_rows_of_a_large_call_equal_a_small_call(sample, device):
    name, (args, kwargs) = sample.op, sample.make(device)
    last_rows = lay_out(lambda t: t[-200:].clone() if len(t) == len(args[0]) else t, args)
    assert_same_bits(run(name, last_rows, kwargs), map_tensors(lambda t: t[-200:], run(name, args, kwargs)))
