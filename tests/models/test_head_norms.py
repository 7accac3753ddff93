"""The norms of q and k join the rotation only where nothing can tell."""

import copy

import pytest
import torch
from rewriting import Rewriting
from tiny_models import LAYERS, counted_ops, relative_error, tiny, token_ids, transformers
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

import torch_blockops as ops

QWEN3 = transformers.models.qwen3.modeling_qwen3
IDS = token_ids("cpu")


def attend(self, q, k):
    k = k.repeat_interleave(self.num_key_value_groups, 1)
    return self.o_proj(((q @ k.mT).softmax(-1) @ k).transpose(1, 2).flatten(2)), None


def spelled_otherwise(self, hidden_states, position_embeddings, **kwargs):
    k = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2))
    q = self.q_norm(self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(2, 1)
    q, k = apply_rotary_pos_emb(q, k, position_embeddings[0], position_embeddings[1])
    return attend(self, q, k)


def reads_a_norm_afterwards(self, hidden_states, position_embeddings, **kwargs):
    q = self.q_norm(self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    k = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    turned, k = apply_rotary_pos_emb(q, k, position_embeddings[0], position_embeddings[1])
    return attend(self, turned + q, k)


def reads_a_norm_before(self, hidden_states, position_embeddings, **kwargs):
    q = self.q_norm(self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    k = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    size = q.abs().mean()
    q, k = apply_rotary_pos_emb(q, k, position_embeddings[0], position_embeddings[1])
    return attend(self, q * size, k)


def keeps_a_norm_in_a_list(self, hidden_states, position_embeddings, **kwargs):
    q = self.q_norm(self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    k = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    kept = [k]
    q, k = apply_rotary_pos_emb(q, k, position_embeddings[0], position_embeddings[1])
    return attend(self, q, k + kept[0])


def writes_to_a_norms_input(self, hidden_states, position_embeddings, **kwargs):
    raw = self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))
    q = self.q_norm(raw).transpose(1, 2)
    k = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    raw += 1
    q, k = apply_rotary_pos_emb(q, k, position_embeddings[0], position_embeddings[1])
    return attend(self, q, k)


def has_a_child_write_to_it(self, hidden_states, position_embeddings, **kwargs):
    raw = self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))
    q = self.q_norm(raw).transpose(1, 2)
    k = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    self.relu(raw)
    q, k = apply_rotary_pos_emb(q, k, position_embeddings[0], position_embeddings[1])
    return attend(self, q, k)


def branches_unseen(self, hidden_states, position_embeddings, absent=None, **kwargs):
    q = self.q_norm(self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    k = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    if absent is None:
        q = q * 2
    q, k = apply_rotary_pos_emb(q, k, position_embeddings[0], position_embeddings[1])
    return attend(self, q, k)


def reads_a_norms_weight(self, hidden_states, position_embeddings, **kwargs):
    q = self.q_norm(self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    k = self.k_norm(self.k_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(1, 2)
    q, k = apply_rotary_pos_emb(q, k, position_embeddings[0], position_embeddings[1])
    return attend(self, q * self.q_norm.weight, k)


NEAR_MISSES = (
    *(reads_a_norm_afterwards, reads_a_norm_before, keeps_a_norm_in_a_list, reads_a_norms_weight),
    *(writes_to_a_norms_input, has_a_child_write_to_it, branches_unseen),
)


@torch.no_grad()
def ops_with_the_stock_logits(ours, stock):
    with counted_ops() as counts:
        assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-5
    return counts["qk_norm_rope"], counts["apply_rope_table"]


@pytest.mark.parametrize("forward", [spelled_otherwise, *NEAR_MISSES])
def test_only_norms_that_the_rotation_alone_reads_are_joined(forward, monkeypatch):
    monkeypatch.setattr(QWEN3.Qwen3Attention, "forward", forward)
    stock = tiny("qwen3")
    for layer in stock.model.layers:
        layer.self_attn.relu = torch.nn.ReLU(inplace=True)
    expected = (0, LAYERS) if forward in NEAR_MISSES else (LAYERS, 0)
    assert ops_with_the_stock_logits(ops.patch(copy.deepcopy(stock)), stock) == expected


class NormWithoutWeight(torch.nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def put_a_function(attention):
    del attention.q_norm
    attention.q_norm = lambda x: x * 2


CHANGES = {
    "a hook": lambda attention: attention.q_norm.register_forward_hook(lambda module, args, y: y.flip(1)),
    "another module": lambda attention: setattr(attention, "k_norm", torch.nn.Softmax(1)),
    "another eps": lambda attention: setattr(attention.k_norm, "variance_epsilon", 0.5),
    "no weight": lambda attention: setattr(attention, "q_norm", NormWithoutWeight()),
    "a function": put_a_function,
}


@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_norm_that_cannot_join_is_called_and_explained(change, is_patched_first):
    ours, stock = tiny("qwen3"), tiny("qwen3")
    if is_patched_first:
        ops.patch(ours)
    for model in (ours, stock):
        CHANGES[change](model.model.layers[1].self_attn)
    if not is_patched_first:
        ops.patch(ours)
    assert ops_with_the_stock_logits(ours, stock) == (LAYERS - 1, 1)
    assert ops.explain(ours)["Qwen3Attention: runs qk_norm_rope"] == LAYERS - 1


def test_the_first_module_of_a_class_does_not_decide_for_the_others():
    class Attention(QWEN3.Qwen3Attention):
        pass

    stock = tiny("qwen3")
    for layer in stock.model.layers:
        layer.self_attn.__class__ = Attention
    stock.model.layers[0].self_attn.q_norm = torch.nn.Identity()
    assert ops_with_the_stock_logits(ops.patch(copy.deepcopy(stock)), stock) == (LAYERS - 1, 1)


def test_hooks_run_in_the_stock_order():
    def order(model):
        seen = []
        for name, child in model.model.layers[0].self_attn.named_children():
            child.register_forward_hook(lambda *_, name=name: seen.append(name))
        model(IDS)
        return seen

    assert order(ops.patch(tiny("qwen3"))) == order(tiny("qwen3"))


def test_explain_and_a_compiled_model_have_the_joined_op():
    assert ops.explain(tiny("qwen3"))["Qwen3Attention: runs qk_norm_rope"] == LAYERS
    torch._dynamo.reset()
    torch.compile(ops.patch(tiny("qwen3")), backend=(backend := Rewriting()), fullgraph=True)(IDS)
    assert backend.counts["qk_norm_rope"] == LAYERS
