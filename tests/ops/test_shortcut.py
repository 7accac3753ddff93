"""A repeated CUDA call skips the dispatcher, but never when that would change what happens."""

import pytest
import torch
from op_inputs import make_inputs
from samples import KERNEL_OPS, REPLAYED_OPS, SAMPLES, SMALL_SAMPLES, sample_id
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from verify import assert_same_bits

import torch_blockops
from torch_blockops.ops import registry

pytestmark = pytest.mark.gpu


@pytest.fixture
def warm():
    x, weight = make_inputs("rms_norm", "cuda")[0]
    return x, weight, torch_blockops.rms_norm(x, weight)


# The other ops may copy a misaligned tensor, and a call that makes a copy is not recorded.
REPLAYED = [SAMPLES[name][0] for name in REPLAYED_OPS if name != "fused_linear"]
# With more rows than its prologue holds, the norm is an op of its own.
REPLAYED += [sample for sample in SAMPLES["fused_linear"] if sample.id in ("inverse", "one-row")]
REPLAYED += [sample for sample in SMALL_SAMPLES if sample.op in KERNEL_OPS and sample.id == "fp16-misaligned"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("sample", REPLAYED, ids=sample_id)
def test_a_repeated_function_call_skips_the_op_and_keeps_its_bits(sample, mode, monkeypatch):
    def results():
        args, kwargs = sample.make("cuda")
        outputs = getattr(torch_blockops, sample.op)(*args, **kwargs)
        outputs = (outputs,) if isinstance(outputs, torch.Tensor) else outputs or ()
        return [*outputs, *args]

    with mode():
        first = results()
        monkeypatch.setattr(getattr(torch.ops.blockops, sample.op), "default", None)
        assert_same_bits(results(), first)


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_modes_still_see_the_op(warm, base):
    seen = []

    def watch(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    hook = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    with type("Watcher", (base,), {hook: watch})():
        outputs = [torch_blockops.rms_norm(*warm[:2]) for _ in range(2)]
    assert seen.count(torch.ops.blockops.rms_norm.default) == 2
    assert_same_bits(outputs, [warm[2]] * 2)


def test_tracers_still_see_the_op(warm):
    x, weight, y = warm
    graph = make_fx(lambda x, weight: torch_blockops.rms_norm(x, weight))(x, weight)
    assert_same_bits([graph(-x, weight)], [-y])


def test_a_fake_mode_still_launches_nothing(warm):
    x, weight, _ = warm
    torch_blockops.fused_add_rms_norm_inplace(x, x.clone(), weight)
    residual = x.clone()
    with FakeTensorMode(allow_non_fake_inputs=True):
        torch_blockops.fused_add_rms_norm_inplace(x, residual, weight)
    assert_same_bits([residual], [x])


def test_a_tangent_is_still_refused(warm):
    x, weight, _ = warm
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="rms_norm has no forward-mode"):
        torch_blockops.rms_norm(forward_ad.make_dual(x, x.clone()), weight)


def test_the_profiler_still_sees_the_op(warm):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch_blockops.rms_norm(*warm[:2])
    assert "blockops::rms_norm" in {event.name for event in profile.events()}


@pytest.mark.parametrize("function", [torch_blockops.rms_norm, torch.ops.blockops.rms_norm], ids=["function", "op"])
def test_autograd_still_records(warm, function):
    x, weight = warm[0], torch.nn.Parameter(warm[1])
    for _ in range(2):
        with torch.no_grad():
            assert not function(x, weight).requires_grad
        assert function(x, weight).grad_fn is not None


def test_an_inplace_op_is_still_refused_under_autograd(warm):
    x, weight = warm[0], torch.nn.Parameter(warm[1])
    with torch.no_grad():
        torch_blockops.fused_add_rms_norm_inplace(x, x.clone(), weight)
    with pytest.raises(RuntimeError, match="requires grad"):
        torch_blockops.fused_add_rms_norm_inplace(x, x.clone(), weight)


def test_q_as_k_is_still_refused():
    q, k, positions = make_inputs("apply_rope", "cuda", k_heads=4)[0]
    torch_blockops.apply_rope_inplace(q, k, positions)
    for alias in (q, q.view_as(q)):
        with pytest.raises(ValueError, match="memory of q"):
            torch_blockops.apply_rope_inplace(q, alias, positions)


def test_a_lazily_negated_view_is_resolved(warm):
    x, weight, y = warm
    assert_same_bits([torch_blockops.rms_norm(torch._neg_view(x), weight) for _ in range(2)], [-y, -y])


def test_vmap_still_batches(warm):
    x, weight, y = warm
    batched = torch.vmap(lambda rows: torch_blockops.rms_norm(rows, weight))(torch.stack([x, -x]))
    assert_same_bits([batched], [torch.stack([y, -y])])


@pytest.mark.parametrize("wrong", [dict(x=None), dict(x=[1.0]), dict(eps="small"), dict(weight=[1.0])])
def test_a_wrong_type_is_still_the_dispatchers_to_refuse(warm, wrong):
    with pytest.raises((RuntimeError, TypeError), match="rms_norm"):
        torch_blockops.rms_norm(**dict(x=warm[0], weight=warm[1]) | wrong)


def test_a_float_for_an_int_is_still_refused(warm):
    torch_blockops.lp_normalize(warm[0], 2)
    with pytest.raises(RuntimeError, match="lp_normalize"):
        torch_blockops.lp_normalize(warm[0], 2.0)


def test_recordings_are_bounded(monkeypatch):
    monkeypatch.setattr("torch_blockops.ops.replay._MOST_SHAPES", 10)
    for rows in range(301, 341):
        torch_blockops.swiglu(*make_inputs("swiglu", "cuda", (rows, 128))[0])
    assert 0 < len(registry._REPLAYERS["swiglu"]._recordings) <= 11
