"""Our rotation reads half of each table. A call finds out whether it may, and as a rule without waiting for the GPU."""

import copy
import gc
import io
import pickle
import weakref
from unittest import mock

import pytest
import torch
from tiny_models import counted_ops, relative_error, tiny, token_ids
from torch.multiprocessing.reductions import StorageWeakRef

import torch_blockops as ops

IDS = token_ids("cpu")
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def ramp(table):
    return torch.linspace(0.5, 1.5, table.shape[-1], device=table.device)


def hooked(model, layer, change):
    """`change(cos, sin)` runs before that layer's attention, and may return other tables."""

    def hook(_, args, kwargs):
        tables = kwargs["position_embeddings"]
        return args, kwargs | {"position_embeddings": change(*tables) or tables}

    model.model.layers[layer].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def rotations(counts):
    return counts["apply_rope_table"] + counts["qk_norm_rope"]


@pytest.mark.parametrize("mode", MODES)
def test_the_models_own_tables_are_not_compared(mode):
    for family in ("llama", "gemma3"):
        stock, patched = tiny(family), ops.patch(tiny(family))
        for ours in (patched, pickle.loads(pickle.dumps(patched))):
            with mode(), counted_ops() as counts, mock.patch.object(torch, "equal", wraps=torch.equal) as equal:
                assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-5
            assert rotations(counts) == len(ours.model.layers) and not equal.called


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_call_does_not_wait_for_the_gpu(mode):
    ours, ids = ops.patch(tiny("llama", torch.bfloat16, "cuda")), IDS.cuda()
    layer, x = ours.model.layers[0], ours.model.embed_tokens(ids).detach()
    positions = torch.arange(ids.shape[1], device="cuda")[None]
    with mode():
        ours(ids)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with counted_ops() as counts:
                layer(x, position_embeddings=ours.model.rotary_emb(x, position_ids=positions))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert rotations(counts) == 1


def scale_in_place(cos, sin):
    sin.mul_(ramp(sin))


def scale_a_view(cos, sin):
    cos[..., :3].neg_()


def replace_the_data(cos, sin):
    cos.data = cos * ramp(cos)


def scale_both_halves(cos, sin):
    cos.mul_(0.5)


# With how many of the two layers then run our rotation, if the hook is on the first and if it is on the second.
CHANGES = {
    "new tables": (lambda cos, sin: (cos * ramp(cos), sin * ramp(sin)), (1, 1)),
    "in place": (scale_in_place, (0, 1)),
    "through a view": (scale_a_view, (0, 1)),
    "new data": (replace_the_data, (0, 1)),
    "both halves alike": (scale_both_halves, (2, 2)),
    "swapped": (lambda cos, sin: (sin, cos), (2, 2)),
    "copied": (lambda *tables: copy.deepcopy(tables), (2, 2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_tables_that_a_hook_changes(name, device):
    (change, expected), ids = CHANGES[name], IDS.to(device)
    for mode in (torch.no_grad, torch.inference_mode):
        for layer in (0, 1):
            stock, ours = (hooked(tiny("llama", device=device), layer, change) for _ in range(2))
            ops.patch(ours)
            with mode(), counted_ops() as counts:
                assert relative_error(ours(ids).logits, stock(ids).logits) < 1e-5
            assert rotations(counts) == expected[layer]


def test_a_learned_factor_on_a_table_gets_the_stock_gradient():
    def gradient(model):
        gain = torch.ones(32, requires_grad=True)
        hooked(model, 0, lambda cos, sin: (cos * gain, sin))(IDS).logits.square().sum().backward()
        return gain.grad

    assert relative_error(gradient(ops.patch(tiny("llama"))), gradient(tiny("llama"))) < 1e-4


def tables_of(model):
    return model.model.rotary_emb(torch.zeros(1), position_ids=torch.arange(5)[None])


def test_tables_can_be_saved_and_loaded():
    torch.save(tables_of(ops.patch(tiny("llama"))), file := io.BytesIO())
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=True), tables_of(tiny("llama")), rtol=0, atol=0)


def test_tables_are_freed_without_a_collection():
    ours = ops.patch(tiny("llama"))
    gc.disable()
    try:
        cos = tables_of(ours)[0]
        table, memory = weakref.ref(cos), StorageWeakRef(cos.untyped_storage())
        del cos
        assert table() is None and memory.expired()
    finally:
        gc.enable()
