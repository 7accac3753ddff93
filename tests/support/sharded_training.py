"""Checks of blocks and models that train in parallel, which sharded_checks.py runs in each process."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from sharded_tensors import Collectives, assert_equal, own_part, spread
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import torch_blockops as ops
import torch_blockops.nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = torch_blockops.nn.RMSNorm(32), torch_blockops.nn.RMSNorm(32)
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (nn.Linear(32, 32, False) for _ in range(7))
        self.q_weight, self.k_weight = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))
        for norm in (self.attention_norm, self.mlp_norm):
            nn.init.normal_(norm.weight)

    def gather(self, y):
        return y.redistribute(placements=[Replicate()]) if isinstance(y, DTensor) else y

    def forward(self, x, cos, sin):
        y = self.gather(self.attention_norm(x))
        q, k, v = (linear(y).unflatten(-1, (4, 8)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        q, k = ops.qk_norm_rope(q, k, self.q_weight, self.k_weight, cos, sin, interleaved=False)
        # Gated linear attention: DTensor has no rule for the CPU's softmax attention.
        mixed = F.silu((q * k).sum(-1, keepdim=True)) * v
        y, h = self.mlp_norm(self.out(mixed.transpose(1, 2).flatten(2)), residual=x)
        y = self.gather(y)
        return h + self.down(ops.swiglu(self.gate(y), self.up(y)))


def block_and_twin():
    """A block, its inputs, a gradient, and a copy's output after the copy's backward."""
    block, angles = Block(), torch.randn(6, 4)
    twin, inputs, grad = (
        copy.deepcopy(block),
        (torch.randn(4, 6, 32), angles.cos(), angles.sin()),
        torch.randn(4, 6, 32),
    )
    expected = twin(*inputs)
    expected.backward(grad)
    return block, inputs, grad, twin, expected


def parallel_block(tokens, compiled, mesh):
    block, (x, *tables), grad, twin, expected = block_and_twin()
    plan = dict.fromkeys(("q", "k", "v", "gate", "up"), ColwiseParallel(use_local_output=False))
    plan |= dict.fromkeys(("out", "down"), RowwiseParallel(output_layouts=tokens, use_local_output=False))
    if tokens.is_shard():
        plan |= dict.fromkeys(("attention_norm", "mlp_norm"), SequenceParallel())
    parallelize_module(block, mesh, plan)
    for module in (block, block.attention_norm, block.mlp_norm):
        for name, weight in module.named_parameters(recurse=False):
            if not isinstance(weight, DTensor):
                setattr(module, name, nn.Parameter(spread(weight, mesh, Replicate())))
    inputs = spread(x, mesh, tokens), *(spread(table, mesh, Replicate()) for table in tables)

    if compiled:
        output = torch.compile(block, backend="aot_eager", fullgraph=True)(*inputs)
        output.backward(spread(grad, mesh, tokens))
    else:
        with Collectives() as forward:
            output = block(*inputs)
        with Collectives() as backward:
            output.backward(spread(grad, mesh, tokens))
        # Megatron's count: the ops add none.
        assert forward.names == (["all_gather", "reduce_scatter"] if tokens.is_shard() else ["all_reduce"]) * 2
        assert backward.names == forward.names
    assert block.q_weight.grad.placements == (Partial(),)
    assert block.mlp_norm.weight.grad.placements == (Partial() if tokens.is_shard() else Replicate(),)
    assert_equal([output, *(t.grad for t in block.parameters())], [expected, *(t.grad for t in twin.parameters())])


def fsdp(mesh):
    block, (x, *tables), grad, twin, expected = block_and_twin()
    for module in (block.attention_norm, block.mlp_norm, block):
        fully_shard(module, mesh=mesh)
    x, grad, expected = (own_part(t, mesh, [Shard(0)]) for t in (x, grad, expected))
    output = block(x, *tables)
    # FSDP averages the ranks' gradients.
    output.backward(2 * grad)
    torch.testing.assert_close(output, expected)
    assert_equal([t.grad for t in block.parameters()], [t.grad for t in twin.parameters()])


def fp8_training_under_fsdp2(mesh):
    twin = ops.fp8_training(nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(2))))
    # Each rank has whole blocks of tokens, so the rounding is that of one process.
    x, grad, model = torch.randn(256, 128), torch.randn(256, 128), copy.deepcopy(twin)
    twin(x).backward(grad)
    for module in (model[0][0], model[1], model):
        fully_shard(module, mesh=mesh)
    model(own_part(x, mesh, [Shard(0)])).backward(2 * own_part(grad, mesh, [Shard(0)]))
    assert_equal([t.grad for t in model.parameters()], [t.grad for t in twin.parameters()])
    split = parallelize_module(copy.deepcopy(twin), mesh, {"0.0": ColwiseParallel()})
    with pytest.raises(TypeError, match="weight is a DTensor"):
        split(x)


def patched_fp8_training_under_fsdp2(mesh):
    from tiny_models import LAYERS, counted_ops, tiny, token_ids

    twin, ids = ops.fp8_training(ops.patch(tiny("llama"))), token_ids("cpu")
    model = copy.deepcopy(twin)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    twin(ids, labels=ids).loss.backward()
    with counted_ops() as counts:
        loss = model(ids, labels=ids).loss
    loss.backward()
    assert [counts[f"{name}_fp8_dual"] for name in ("rms_norm", "fused_add_rms_norm", "swiglu")] == [LAYERS] * 3
    assert_equal([t.grad for t in model.parameters()], [t.grad for t in twin.parameters()])


def lora_on_quantized_layers_under_ddp_and_fsdp2(mesh):
    import peft
    from tiny_models import tiny, token_ids

    base, ids = ops.patch(ops.quantize(tiny("llama"), "nvfp4"), fused_loss=True), token_ids("cpu")
    twin = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    copied = nn.parallel.DistributedDataParallel(copy.deepcopy(twin), broadcast_buffers=False)
    sharded = copy.deepcopy(twin)
    for module in (*sharded.get_base_model().model.layers, sharded):
        fully_shard(module, mesh=mesh)
    twin(ids, labels=ids).loss.backward()
    own, expected = own_part(ids, mesh, [Shard(0)]), [t.grad for t in twin.parameters() if t.requires_grad]
    for model in (copied, sharded):
        model(own, labels=own).loss.backward()
    torch.testing.assert_close([t.grad for t in copied.parameters() if t.requires_grad], expected)
    assert_equal([t.grad for t in sharded.parameters() if t.requires_grad], expected)


CHECKS = {
    "tensor_parallel": functools.partial(parallel_block, Replicate(), False),
    "sequence_parallel": functools.partial(parallel_block, Shard(1), False),
    "sequence_parallel_compiled": functools.partial(parallel_block, Shard(1), True),
    "fsdp": fsdp,
    "fp8_training_under_fsdp2": fp8_training_under_fsdp2,
    "patched_fp8_training_under_fsdp2": patched_fp8_training_under_fsdp2,
    "lora_on_quantized_layers_under_ddp_and_fsdp2": lora_on_quantized_layers_under_ddp_and_fsdp2,
}
