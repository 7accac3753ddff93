import pytest
import torch
from op_inputs import MUTATED
from samples import ALL_SAMPLES, BACKWARD_SAMPLES, CORE_OPS, OPS, SAMPLES, SMALL_SAMPLES, sample_id
from tensors import map_tensors
from verify import assert_same_bits, bits, op, run, verify


@pytest.fixture
def fp8_in_opcheck(monkeypatch):
    """opcheck compares inputs with allclose and sums all outputs into a loss; neither works on codes or scales."""
    allclose, total = torch.allclose, torch.Tensor.sum

    def allclose_or_same_bytes(a, b, *args, **kwargs):
        return torch.equal(bits(a), bits(b)) if a.element_size() == 1 else allclose(a, b, *args, **kwargs)

    def widening_sum(t, *args, **kwargs):
        return total(t.float() if t.element_size() == 1 else t, *args, **kwargs)

    monkeypatch.setattr(torch, "allclose", allclose_or_same_bytes)
    monkeypatch.setattr(torch.Tensor, "sum", widening_sum)


def assert_opcheck_passes(name, args, kwargs):
    assert set(torch.library.opcheck(op(name), args, kwargs).values()) == {"SUCCESS"}


def test_every_registered_op_has_samples():
    # These only hide other ops from the compiler, and have their opchecks beside the tests of the loss and the experts.
    names = set(torch._C._dispatch_get_all_op_names()) - {
        "blockops::_linear_cross_entropy",
        "blockops::_stacked_linear",
    }
    assert {name.removeprefix("blockops::") for name in names if name.startswith("blockops::")} == set(SAMPLES)


@pytest.mark.usefixtures("fp8_in_opcheck")
@pytest.mark.parametrize("sample", [sample for sample in SMALL_SAMPLES if sample.op in CORE_OPS], ids=sample_id)
def test_opcheck(sample, device):
    args, kwargs = sample.make(device)
    if sample.op not in MUTATED:
        args = map_tensors(lambda t: t.requires_grad_(t.is_floating_point() and t.element_size() > 1), args)
    assert_opcheck_passes(sample.op, args, kwargs)


@pytest.mark.usefixtures("fp8_in_opcheck")
@pytest.mark.parametrize("name", [name for name in OPS if name not in MUTATED])
def test_opcheck_without_requires_grad(name, device):
    assert_opcheck_passes(name, *SAMPLES[name][0].make(device))


@pytest.mark.parametrize("sample", [s for s in BACKWARD_SAMPLES if s.id not in ("many-rows", "fp64")], ids=sample_id)
def test_opcheck_of_the_backward_ops(sample, device):
    assert_opcheck_passes(sample.op, *sample.make(device))


@pytest.mark.parametrize("sample", ALL_SAMPLES + BACKWARD_SAMPLES, ids=sample_id)
def test_samples_match_the_oracles_and_repeat_exactly(sample, device):
    first = verify(sample.op, *sample.make(device))
    assert_same_bits(run(sample.op, *sample.make(device)), first)
