"""`decode_gated_delta` beside Qwen3.5's own module, and the proof that lets it take that module's place."""

import copy
import inspect
import sys

import pytest
import torch
from looping import assert_same_tokens, cache_of, fast, last_program, loop_everywhere  # noqa: F401
from op_inputs import make_inputs
from tiny_families import tiny_family
from tiny_models import counted_ops, relative_error, token_ids, transformers
from verify import verify

import torch_blockops as ops
from torch_blockops.generation import recurrent
from torch_blockops.tracing import identities

STEPS = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}


@torch.no_grad()
def qwen(device="cpu", **sizes):
    model = tiny_family("qwen3_5_text", **{"linear_num_value_heads": 4, "linear_key_head_dim": 32} | sizes)
    mixer = model.model.layers[0].linear_attn
    mixer.conv1d.weight.normal_()
    mixer.A_log.normal_(-2, 1)
    for parameter in (mixer.dt_bias, mixer.norm.weight):
        parameter.normal_(1, 0.3)
    return model.to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_many_steps_are_as_near_to_the_stock_module_in_fp32_as_it_is_itself(dtype, device):
    model = qwen(device, linear_key_head_dim=128, linear_value_head_dim=128).to(dtype)
    mixer, x = model.model.layers[0].linear_attn, torch.randn(2, 40, 128, device=device).to(dtype)

    def stock(module, x):
        cache = transformers.DynamicCache(config=model.config)
        module(x[:, :8], cache)
        before = copy.deepcopy(cache.layers[0])
        return torch.cat([module(each, cache) for each in x[:, 8:].split(1, 1)], 1), before

    (exact, _), (theirs, layer) = stock(copy.deepcopy(mixer).float(), x.float()), stock(mixer, x)
    states = layer.conv_states[0], layer.recurrent_states[0]
    weights = mixer.conv1d.weight[:, 0], mixer.A_log, mixer.dt_bias, mixer.norm.weight
    projections = mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_a, mixer.in_proj_b
    steps = [ops.decode_gated_delta(*(p(each) for p in projections), *states, *weights) for each in x[:, 8:].unbind(1)]
    assert relative_error(mixer.out_proj(torch.stack(steps, 1)), exact) < max(relative_error(theirs, exact), 1e-5)


@pytest.mark.parametrize("shift", [-200, -12, 30, 200])
def test_the_slowest_and_the_fastest_decays(shift, device):
    args, _ = make_inputs("decode_gated_delta", device, dtype=torch.float32)
    args[2].add_(shift)
    args[7].fill_(5.0)
    verify("decode_gated_delta", args, {})


@pytest.mark.parametrize("format", [None, pytest.param("nvfp4", marks=pytest.mark.full)])
def test_generate_runs_the_op_between_fused_products_and_leaves_the_stock_cache(format, device):
    stock = qwen(device) if format is None else ops.quantize(qwen(device), format)
    ours, options = ops.patch(copy.deepcopy(stock)), {"input_ids": token_ids(device, 3, 8), **STEPS}
    assert_same_tokens(ours, stock, **options)
    assert last_program(ours).recurrent == {0: True}
    results = (
        fast(ours, **options, return_dict_in_generate=True),
        stock.generate(**options, return_dict_in_generate=True),
    )
    for actual, expected in zip(*(recurrent.tensors(cache_of(each).layers[0]) for each in results), strict=True):
        assert relative_error(actual.float(), expected.float()) < 1e-4
    if device == "cpu":
        with counted_ops() as counts:
            fast(ours, **options)
        # Five for this layer, four for the other, and the head.
        assert counts["fused_linear"] == 10 * counts["decode_gated_delta"] > 0


def _changed(module, name, old, new):
    """A function of the family's file with one change, which still passes for that file's own."""
    home = sys.modules[type(module).__module__]
    function, scope = inspect.unwrap(getattr(home, name)), {}
    source = inspect.getsource(function)
    assert old in source
    exec(compile(source.replace(old, new), function.__code__.co_filename, "exec"), vars(home), scope)
    return home, name, scope[name]


NEAR_MISSES = {
    "a rare clamp": ("l2norm", "return x * inv_norm", "return (x * inv_norm).clamp(-0.99, 0.99)"),
    "another eps": ("l2norm", "+ eps)", "+ 1.001 * eps)"),
    "a coarse cast": ("l2norm", "return x * inv_norm", "return (x * inv_norm).half().float()"),
}


@pytest.mark.full
@pytest.mark.parametrize("miss", [*NEAR_MISSES, "a bias", "another gate", "another activation"])
def test_a_near_miss_keeps_its_own_code(miss, monkeypatch):
    stock = qwen()
    mixer = stock.model.layers[0].linear_attn
    if miss == "a bias":
        mixer.conv1d.bias = torch.nn.Parameter(torch.zeros(mixer.conv_dim))
    elif miss == "another gate":
        mixer.norm.activation = "sigmoid"
    elif miss == "another activation":
        mixer.activation = "gelu"
    else:
        monkeypatch.setattr(*_changed(mixer, *NEAR_MISSES[miss]))
    ours = ops.patch(copy.deepcopy(stock))
    assert_same_tokens(ours, stock, input_ids=token_ids("cpu", 2, 8), **STEPS)
    assert last_program(ours).recurrent == {0: False}


@pytest.mark.parametrize(
    ("other", "is_identical"),
    [
        (lambda x, y: (y.sigmoid() * y * x).mT.mT.mean(1) * 4, True),
        (lambda x, y: (x * torch.nn.functional.silu(y)).sum(0), False),
        (lambda x, y: (y * torch.nn.functional.silu(x)).sum(1), False),
        (lambda x, y: (x * torch.nn.functional.silu(y) + 1e-30).sum(1), False),
        (lambda x, y: x.mul_(torch.nn.functional.silu(y)).sum(1), False),
    ],
)
def test_identities(other, is_identical):
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    first = identities.recorded(lambda: [(inputs[0] * torch.nn.functional.silu(inputs[1])).sum(1)], inputs)
    assert identities.are_identical(first, identities.recorded(lambda: [other(*inputs)], inputs)) is is_identical
