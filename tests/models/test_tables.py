"""Our rotation reads half of each table. A call finds out whether it may, and as a rule without waiting for the GPU."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from tiny_models import counted_ops, relative_error, tiny, token_ids
from torch.fx.experimental.proxy_tensor import make_fx

import torch_blockops as ops
from torch_blockops.models import table_halves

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


def test_a_hook_that_writes_through_data_before_the_first_rotation_is_seen(device):
    def write(_, args, kwargs):
        cos = kwargs["position_embeddings"][0]
        cos.data.mul_(ramp(cos))

    for place in ("model.layers.0", "model.layers.0.self_attn"):
        stock, ours = tiny("llama", device=device), ops.patch(tiny("llama", device=device))
        for model in (stock, ours):
            model.get_submodule(place).register_forward_pre_hook(write, with_kwargs=True)
        assert relative_error(ours(IDS.to(device)).logits, stock(IDS.to(device)).logits) < 1e-5


def tables_of(model, step=1):
    return model.model.rotary_emb(torch.zeros(1), position_ids=torch.arange(5)[None] * step)


class Layer(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.layer = model.model.layers[0]

    def forward(self, x, cos, sin):
        return self.layer(x, position_embeddings=(cos, sin))


@pytest.mark.parametrize("change", [scale_in_place, scale_a_view, replace_the_data])
def test_a_write_with_no_hook_is_seen(change):
    """A hook alone has a table compared. Here only its version or its address can tell."""
    stock, ours, x = tiny("llama"), ops.patch(tiny("llama")), torch.randn(1, 5, 128)
    for mode in MODES:
        with mode(), counted_ops() as counts:
            tables = tables_of(ours)
            Layer(ours)(x, *tables)
            change(*tables)
            torch.testing.assert_close(Layer(ours)(x, *tables), Layer(stock)(x, *tables))
        assert rotations(counts) == 1


@torch.no_grad()
def test_a_new_rotary_module_is_read_whole_and_compiles_after_another_patch():
    stock, ours = tiny("llama"), ops.patch(tiny("llama"))

    class Ramped(type(stock.model.rotary_emb)):
        def forward(self, x, position_ids):
            return tuple(table * ramp(table) for table in super().forward(x, position_ids))

    for model in (stock, ours):
        model.model.rotary_emb = Ramped(model.config)
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-5
    compiled = torch.compile(ops.patch(ours), backend="eager", fullgraph=True)
    assert relative_error(compiled(IDS, use_cache=False).logits, stock(IDS).logits) < 1e-5


@torch.inference_mode()
def test_tables_that_were_saved_are_judged_by_their_values():
    stock, ours, x = tiny("llama"), ops.patch(tiny("llama")), torch.randn(1, 5, 128)
    # A copy often gets the address of the table that was freed before it.
    for turn in range(20):
        cos, sin = tables_of(ours)
        cos.mul_(ramp(cos) if turn % 2 else 1)
        torch.save((cos, sin), file := io.BytesIO())
        del cos, sin
        tables = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        torch.testing.assert_close(Layer(ours)(x, *tables), Layer(stock)(x, *tables))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
@torch.no_grad()
def test_a_traced_layer_reads_the_tables_that_it_is_given():
    stock, ours, x = tiny("llama"), ops.patch(tiny("llama")), torch.randn(1, 5, 128)
    for trace in (torch.jit.trace, lambda layer, inputs: make_fx(layer)(*inputs)):
        traced = trace(Layer(ours), (x, *tables_of(ours)))
        torch.testing.assert_close(traced(x, *tables_of(stock, 3)), Layer(stock)(x, *tables_of(stock, 3)))


def test_tables_that_are_made_under_vmap():
    stock, ours, x = tiny("llama"), ops.patch(tiny("llama")), torch.randn(1, 5, 128)

    def by_positions(model):
        run = torch.vmap(lambda positions: Layer(model)(x, *model.model.rotary_emb(x, position_ids=positions)))
        return run(torch.arange(10).square().view(2, 1, 5))

    torch.testing.assert_close(by_positions(ours), by_positions(stock))


def test_nothing_of_a_table_outlives_it():
    ours, before = ops.patch(tiny("llama")), set(table_halves._ANSWERS)
    tables = tables_of(ours)
    assert len(set(table_halves._ANSWERS) - before) == 2
    del tables
    assert set(table_halves._ANSWERS) <= before
