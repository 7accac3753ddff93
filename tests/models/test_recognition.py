"""`patch` goes by what a module computes: other spellings are taken, and near misses are left."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from tiny_models import counted_ops, relative_error, tiny, token_ids, transformers

import torch_blockops as ops
from torch_blockops.generation.examples import Examples
from torch_blockops.tracing.graph import Untraceable

LLAMA = transformers.models.llama.modeling_llama
IDS = token_ids("cpu")


class Parts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.tiny = torch.nn.Parameter(torch.rand(128) + 0.5), 0.1
        self.a, self.b, self.c = (torch.nn.Linear(128, 128) for _ in range(3))


def module_of(forward, children=True):
    module = type("Own", (Parts,), {"forward": forward})()
    if not children:
        del module.a, module.b, module.c
    return module


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def unit(x):
    return x * (mean_square(x) + 0.1).rsqrt()


NORMS = {
    "divided": lambda self, x: x / torch.sqrt((x * x).mean(dim=-1, keepdim=True) + self.tiny) * self.gain,
    "offset": lambda self, x: (1 + self.gain) * (x * (self.tiny + mean_square(x)) ** -0.5),
    "functional": lambda self, x: F.rms_norm(x, (128,), self.gain, 0.1),
    "over the weight's shape": lambda self, x: F.rms_norm(x, self.gain.shape, self.gain, self.tiny),
    "summed": lambda self, x: x * (x.square().sum(-1, keepdim=True) / x.size(-1) + self.tiny).rsqrt() * self.gain,
    "rounded for a narrow weight": lambda self, x: (
        self.gain * unit(x.float()).to(self.gain.dtype) if self.gain.dtype != torch.float32 else self.gain * unit(x)
    ),
    "spelled by size": lambda self, x: unit(x.float()).to(x.dtype) if x.shape[1] > 4096 else unit(x),
}
NOT_NORMS = {
    "eps outside the root": lambda self, x: x / (mean_square(x).sqrt() + 1e-9) * self.gain,
    "centred": lambda self, x: (x - x.mean(-1, keepdim=True)) * (mean_square(x) + self.tiny).rsqrt() * self.gain,
    "clamped": lambda self, x: (x * (mean_square(x) + self.tiny).rsqrt() * self.gain).clamp(max=1e4),
    "in training": lambda self, x: x * (mean_square(x) + (0.2 if self.training else 0.1)).rsqrt() * self.gain,
    "when long": lambda self, x: x * (mean_square(x) + 0.1).rsqrt() * self.gain * (2 if x.shape[1] > 4096 else 1),
    "by value": lambda self, x: x if x.abs().max() > 1e6 else x * (mean_square(x) + 0.1).rsqrt() * self.gain,
    "wider in training": lambda self, x: unit(x.float() if self.training else x) * self.gain,
    "wider when long": lambda self, x: unit(x.float() if x.shape[1] > 4096 else x) * self.gain,
    "only summed": lambda self, x: x * (x.square().sum(-1, keepdim=True) + 0.1).rsqrt() * self.gain,
    "without a weight or an eps": lambda self, x: F.rms_norm(x, (128,)),
    "in fp16": lambda self, x: x * (mean_square(x.half()) + 0.1).rsqrt() * self.gain,
    "another dimension": lambda self, x: x * (x.pow(2).mean(1, keepdim=True) + 0.1).rsqrt() * self.gain,
    "with an effect": lambda self, x: setattr(self, "last", x) or x * (mean_square(x) + 0.1).rsqrt() * self.gain,
}
MLPS = {
    "silu": lambda self, x: self.c(self.b(x) * F.silu(self.a(x))),
    "sigmoid": lambda self, x: self.c((gate := self.a(x)) * gate.sigmoid() * self.b(x)),
    "tanh gelu": lambda self, x: self.c(F.gelu(self.a(x), approximate="tanh") * self.b(x)),
}
NOT_MLPS = {
    "exact gelu": lambda self, x: self.c(F.gelu(self.a(x)) * self.b(x)),
    "clamped": lambda self, x: self.c(F.silu(self.a(x)).clamp(max=1e3) * self.b(x)),
    "in training": lambda self, x: self.c((F.relu if self.training else F.silu)(self.a(x)) * self.b(x)),
    "when long": lambda self, x: self.c(F.silu(self.a(x)) * self.b(x)) if x.shape[1] < 4096 else x,
}


@pytest.mark.parametrize("name", [*NORMS, *MLPS])
def test_a_module_of_ones_own_is_recognized(name):
    stock, x = module_of((NORMS | MLPS)[name], name in MLPS), torch.randn(2, 5, 128)
    ours = ops.patch(copy.deepcopy(stock))
    with counted_ops() as counts:
        assert relative_error(ours(x), stock(x)) < 1e-6
    assert list(counts) == ["rms_norm" if name in NORMS else "geglu" if "gelu" in name else "swiglu"]


@pytest.mark.parametrize(
    "module",
    [
        *(pytest.param(module_of(forward, False), id=f"norm, {name}") for name, forward in NOT_NORMS.items()),
        *(pytest.param(module_of(forward), id=f"MLP, {name}") for name, forward in NOT_MLPS.items()),
    ],
)
def test_a_near_miss_is_left(module):
    with pytest.raises(ValueError, match="has no RMSNorm, gated activation or RoPE"):
        ops.patch(module)
    (line,) = ops.explain(module)
    assert line.startswith("Own: left, since ")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_torchs_norm_with_its_default_eps(dtype):
    stock, x = torch.nn.RMSNorm(128), (torch.randn(2, 128) * 1e-4).to(dtype)
    ours = ops.patch(copy.deepcopy(stock)).to(dtype)
    with counted_ops() as counts:
        torch.testing.assert_close(ours(x), stock.to(dtype)(x))
    assert list(counts) == ["rms_norm"]
    torch.testing.assert_close(torch.compile(ours, backend="eager", fullgraph=True)(x), stock(x))


def test_an_activation_that_is_wider_in_training_is_left():
    model = tiny("llama")
    for layer in model.model.layers:
        layer.mlp.act_fn = module_of(lambda self, x: F.silu(x.float() if self.training else x), False)
    assert "LlamaMLP: runs swiglu" not in ops.explain(model)


@pytest.mark.parametrize("is_wider", [False, True])
def test_a_rotation_that_differs_at_long_positions_is_left(is_wider, monkeypatch):
    stock = LLAMA.apply_rotary_pos_emb

    def rotate(q, k, *tables):
        if q.shape[2] < 9999:
            return stock(q, k, *tables)
        return stock(q.float(), k.float(), *tables) if is_wider else (q, k)

    monkeypatch.setattr(LLAMA, "apply_rotary_pos_emb", rotate)
    with counted_ops() as counts:
        ops.patch(tiny("llama"))(IDS)
    assert "swiglu" in counts and "apply_rope_table" not in counts


apply_rotary_pos_emb, KEPT = LLAMA.apply_rotary_pos_emb, None


def keeps_its_queries(self, hidden_states, position_embeddings, **kwargs):
    global KEPT
    q = self.q_proj(hidden_states).unflatten(-1, (4, 32)).transpose(1, 2)
    KEPT, _ = apply_rotary_pos_emb(q, q, position_embeddings[0], position_embeddings[1])
    return hidden_states, None


def reads_a_later_global(self, hidden_states, position_embeddings, **kwargs):
    q = self.q_proj(hidden_states).unflatten(-1, (4, 32)).transpose(1, 2)
    q, _ = apply_rotary_pos_emb(q, q, position_embeddings[0], position_embeddings[1])
    return q.transpose(1, 2).flatten(2) * LATER, None  # noqa: F821


def test_an_attention_that_assigns_to_a_global_is_left(monkeypatch):
    monkeypatch.setattr(LLAMA.LlamaAttention, "forward", keeps_its_queries)
    monkeypatch.setitem(globals(), "KEPT", None)
    model = ops.patch(tiny("llama"))
    model(IDS, use_cache=False)
    assert KEPT is not None and "LlamaAttention: left, since it assigns to KEPT" in ops.explain(model)


def test_an_attention_sees_a_global_that_is_defined_after_the_patch(monkeypatch):
    monkeypatch.setattr(LLAMA.LlamaAttention, "forward", reads_a_later_global)
    ours = ops.patch(tiny("llama"))
    assert "LlamaAttention: runs apply_rope_table" in ops.explain(ours)
    monkeypatch.setitem(globals(), "LATER", 2.0)
    assert relative_error(ours(IDS, use_cache=False).logits, tiny("llama")(IDS, use_cache=False).logits) < 1e-5


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 1

    def forward(self, x):
        self.length += 1
        return x


class NormWithACall(LLAMA.LlamaRMSNorm):
    def __call__(self, x):
        return super().__call__(x) * 2


def reads_around_a_child(self, x):
    before = self.counter.length
    y = self.counter(F.silu(self.a(x)) * self.b(x))
    return y * before + self.counter.length


def writes_between_add_and_norm(self, x):
    total = x + self.a(x)
    F.hardtanh(total, -0.5, 0.5, True)
    return self.norm(total)


def squares_its_argument(self, x):
    x **= 2
    return F.silu(self.a(x)) * self.b(x)


EFFECTS = {
    "a read before a child changes it": reads_around_a_child,
    "a child writes the gate": lambda self, x: F.silu(x) * self.a(self.clipping(x)) + self.norm(x),
    "the gate is another child's input": lambda self, x: F.silu(self.counter(x)) * self.a(self.clipping(x)),
    "inplace as an argument": writes_between_add_and_norm,
    "an augmented power": squares_its_argument,
    "a norm's own call": lambda self, x: self.doubling(x + self.a(x)),
    "a view of a transposed norm": lambda self, x: self.norm(x.mT.contiguous().mT).mT.view(2, -1),
}


@pytest.mark.parametrize("name", EFFECTS)
@torch.no_grad()
def test_effects_keep_their_order(name):
    stock, x = type("Own", (Parts,), {"forward": EFFECTS[name]})(), torch.randn(2, 5, 128)
    stock.counter, stock.clipping = Counter(), torch.nn.ReLU(inplace=True)
    stock.norm, stock.doubling = LLAMA.LlamaRMSNorm(128), NormWithACall(128)
    ours, own_x = ops.patch(copy.deepcopy(stock)), x.clone()
    torch.testing.assert_close((ours(own_x), own_x), (stock(x), x))


def test_explain_says_what_is_replaced_and_changes_nothing():
    model = tiny("llama")
    lines = ops.explain(model)
    assert lines["LlamaRMSNorm: runs rms_norm"] == 5 and lines["LlamaAttention: runs apply_rope_table"] == 2
    assert type(model.model.norm) is LLAMA.LlamaRMSNorm and ops.explain(ops.patch(model)) == lines


def test_what_explain_says_runs_whichever_models_came_before():
    for activation, op in (("silu", "swiglu"), ("gelu_new", "geglu"), ("relu", None)):
        model = ops.patch(tiny("llama", hidden_act=activation))
        with counted_ops() as counts:
            model(IDS)
        assert set(counts) & {"swiglu", "geglu"} == {op} - {None}
        (line,) = (each for each in ops.explain(model) if each.startswith("LlamaMLP"))
        assert line == f"LlamaMLP: runs {op}" if op else "left, since it has no gated SiLU" in line


def test_explain_does_not_blame_a_gated_norm_for_its_second_argument():
    gated = module_of(lambda self, x, gate: unit(x) * gate, False)
    assert ops.explain(gated) == {"Own: left, since it computes none of our ops": 1}


def test_on_the_meta_device_and_without_random_numbers():
    stock = tiny("phi3")
    with torch.device("meta"):
        model = type(stock)(stock.config)
        state = torch.get_rng_state()
        ops.patch(model)
    assert torch.equal(torch.get_rng_state(), state)
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    model.model.rotary_emb.inv_freq.copy_(stock.model.rotary_emb.inv_freq)
    with counted_ops() as counts:
        assert relative_error(pickle.loads(pickle.dumps(model)).eval()(IDS).logits, stock(IDS).logits) < 1e-5
    assert set(counts) == {"rms_norm", "fused_add_rms_norm", "swiglu", "apply_rope_table"}


def test_code_that_wants_an_address_is_not_traced():
    """A kernel of another library would be launched on the null address of a fake tensor."""

    examples = Examples(torch.device("cpu"))
    with pytest.raises(Untraceable, match="data pointer"):
        examples.run("a kernel", torch.Tensor.data_ptr, examples.tensor((4,), torch.float32))
