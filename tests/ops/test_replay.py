"""Which calls repeat a recorded launch, and with which addresses. A list stands in for the GPU."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

import torch_blockops
from torch_blockops import gpu
from torch_blockops.ops import registry, replay

STREAM = 77


@pytest.fixture
def card(monkeypatch):
    """`card.record` pretends that a call launched a kernel on `tensors`, and then on its output."""
    launches, kernels = [], mock.Mock()

    def record(name, args, kwargs, tensors):
        output = registry.CHECKERS[name](*args, **kwargs).allocate()
        launch = SimpleNamespace(
            function=lambda stream, arguments: launches.append((stream, *arguments)),
            device_index=0,
            tensors=[*tensors, output],
            arguments=(5,),
            scratch=(),
        )
        registry._REPLAYERS[name].record(args, kwargs, output, launch)

    def replays(function, *args, **kwargs):
        before = len(launches)
        function(*args, **kwargs)
        return len(launches) > before

    for replayer in registry._REPLAYERS.values():
        monkeypatch.setattr(replayer, "_recordings", {})
    monkeypatch.setitem(vars(gpu), "kernels", kernels)
    monkeypatch.setattr(replay, "MISSING_FOR_REPLAY", [])
    monkeypatch.setattr(replay, "_THREAD", replay._Thread())
    monkeypatch.setattr(replay, "current_device", lambda: 0)
    monkeypatch.setattr(replay, "current_raw_stream", lambda index: STREAM)
    monkeypatch.setattr(replay, "empty_strided_cuda", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]))
    bind_context = kernels.runtime.device.bind_context
    return SimpleNamespace(record=record, replays=replays, launches=launches, bind_context=bind_context)


def addresses(*tensors):
    return tuple(tensor.data_ptr() for tensor in tensors)


def product_inputs():
    return torch.randn(2, 32), [torch.randn(8, 32), torch.randn(8, 32)], [torch.randn(8), torch.randn(8)]


@pytest.fixture
def warm_product(card):
    x, weights, biases = product_inputs()
    card.record("fused_linear", (x, weights, [], [], biases), {}, [weights[1], biases[1], x, weights[0], biases[0]])
    return product_inputs()


@pytest.mark.parametrize("function", [torch_blockops.fused_linear, torch.ops.blockops.fused_linear])
@pytest.mark.parametrize("sequence", [list, tuple])
def test_the_tensors_of_lists_reach_their_places(card, warm_product, function, sequence):
    x, weights, biases = warm_product
    y = function(x, sequence(weights), sequence(), sequence(), sequence(biases))
    assert card.launches == [(STREAM, *addresses(weights[1], biases[1], x, weights[0], biases[0], y), 5)]


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[:4],
        lambda weight: weight.T.contiguous().T,
        lambda weight: torch.randn(257)[1:].view(8, 32),
        lambda weight: weight.requires_grad_(),
    ],
    ids=["shape", "strides", "alignment", "requires_grad"],
)
def test_the_tensors_of_lists_are_guarded(card, warm_product, change):
    x, weights, biases = warm_product
    weights[1] = change(weights[1])
    biases[1] = biases[1][: len(weights[1])]
    assert not card.replays(torch_blockops.fused_linear, x, weights, biases=biases)


def test_a_tensor_cannot_move_to_another_list_nor_a_length_stand_for_one(card, warm_product):
    x, weights, biases = warm_product
    with pytest.raises(ValueError, match="length of scales"):
        torch_blockops.fused_linear(x, weights, biases)
    with pytest.raises(RuntimeError, match="scales"):
        torch_blockops.fused_linear(x, weights, 0, 0, biases)
    with pytest.raises((RuntimeError, TypeError), match="weights"):
        torch_blockops.fused_linear(x, [weights[0], None], biases=biases)


def test_a_tangent_in_a_list_is_carried(card, warm_product):
    x, weights, biases = warm_product
    with forward_ad.dual_level():
        weights[1] = forward_ad.make_dual(weights[1], torch.ones(8, 32))
        tangent = forward_ad.unpack_dual(torch_blockops.fused_linear(x, weights, biases=biases)).tangent
    torch.testing.assert_close(tangent, torch.cat([torch.zeros(2, 8), x.sum(1, keepdim=True).expand(2, 8)], 1))


def test_a_subclass_in_a_list_still_sees_the_op(card):
    seen = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x, weight = torch.randn(2, 32), torch.randn(8, 32).as_subclass(Watching)
    card.record("fused_linear", (x, [weight], [], [], []), {}, [x, weight])
    assert card.replays(torch_blockops.fused_linear, x, [weight])
    assert torch.ops.blockops.fused_linear.default in seen


def test_a_tensor_that_was_passed_twice_must_be_passed_twice(card):
    x, weight = torch.randn(2, 32), torch.randn(8, 32)
    card.record("fused_linear", (x, [weight, weight], [], [], []), {}, [x, weight, weight])
    assert card.replays(torch_blockops.fused_linear, x, [weight.clone()] * 2)
    assert not card.replays(torch_blockops.fused_linear, x, [weight, weight.clone()])


def test_only_the_changed_tensor_gets_a_new_version_after_a_list_and_an_absent_tensor(card):
    schema = "f(Tensor x, Tensor? absent, Tensor[] others, float eps, Tensor(a!) changed, Tensor last) -> ()"
    replayer = replay.Replayer(registry.Signature(torch._C.parse_schema(schema)))
    tensors = x, first, second, changed, last = [torch.ones(4) for _ in range(5)]
    args = x, None, [first, second], 0.5, changed, last
    launch = SimpleNamespace(function=mock.Mock(), device_index=0, tensors=tensors, arguments=(), scratch=())
    replayer.record(args, {}, None, launch)
    assert replayer.replay(args, {}) is None
    assert [tensor._version for tensor in tensors] == [0, 0, 0, 1, 0]


def test_attention_replays_with_absent_tensors_but_not_with_one_cache_twice(card):
    new, caches = [torch.randn(1, 2, 1, 8) for _ in range(3)], [torch.zeros(1, 2, 4, 8) for _ in range(2)]
    lengths, sinks = torch.tensor([1]), torch.randn(2)
    card.record("decode_attention", (*new, *caches, lengths, *[None] * 5, sinks), {}, [sinks, *caches])
    y = torch_blockops.decode_attention(*new, *caches, lengths, sinks=sinks)
    assert card.launches == [(STREAM, *addresses(sinks, *caches, y), 5)]
    assert [tensor._version for tensor in (*new, *caches, lengths, sinks)] == [0, 0, 0, 1, 1, 0, 0]
    with pytest.raises(ValueError, match="key_cache itself"):
        torch_blockops.decode_attention(*new, caches[0], caches[0], lengths, sinks=sinks)


def outcome(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error)
    return None


_X, _DATA, _SCALES = torch.ones(2, 16), torch.zeros(16, dtype=torch.uint8), torch.ones(1)


@pytest.mark.parametrize(
    "name, warm, lookalike",
    [
        ("lp_normalize", ((_X, 2), {}), ((_X, 2.0), {})),
        ("lp_normalize", ((_X, 1), {}), ((_X, 1.0), {})),
        ("lp_normalize", ((_X, 2, 1), {}), ((_X, 2, 1 + 0j), {})),
        ("sample_tokens", ((_X,), dict(top_k=3)), ((_X,), dict(top_k=3.0))),
        ("dequantize_block_scaled", ((_DATA, _SCALES, [2, 16]), {}), ((_DATA, _SCALES, [2.0, 16]), {})),
    ],
)
def test_an_equal_value_of_another_type_is_refused_warm_as_cold(card, name, warm, lookalike):
    function = getattr(torch_blockops, name)
    cold = outcome(function, *lookalike[0], **lookalike[1])
    card.record(name, *warm, warm[0][:1])
    assert card.replays(function, *warm[0], **warm[1])
    assert cold is not None and outcome(function, *lookalike[0], **lookalike[1]) is cold


def test_a_bool_is_left_to_the_dispatcher_and_an_int_for_a_float_is_not(card):
    card.record("lp_normalize", (_X, 1), dict(eps=1.0), [_X])
    replayer = registry._REPLAYERS["lp_normalize"]
    assert replayer.replay((_X, 1), dict(eps=1)) is not replay.MISS
    assert replayer.replay((_X, True), dict(eps=1.0)) is replay.MISS
    assert replayer.replay((_X, 1), dict(eps=True)) is replay.MISS
    assert replayer.replay((_X, 1), dict(eps=10**400)) is replay.MISS


def test_the_sign_of_a_zero_counts(card):
    card.record("rms_norm", (_X, None, 0.0), {}, [_X])
    assert card.replays(torch_blockops.rms_norm, _X, None, 0.0)
    assert not card.replays(torch_blockops.rms_norm, _X, None, -0.0)


def test_each_thread_gets_a_context_once_before_its_first_replay(card):
    card.record("rms_norm", (_X,), {}, [_X])
    card.bind_context.side_effect = card.launches.append
    for _ in range(2):
        thread = threading.Thread(target=lambda: [torch_blockops.rms_norm(_X) for _ in range(2)])
        thread.start()
        thread.join()
    assert [event == 0 for event in card.launches] == [True, False, False] * 2
