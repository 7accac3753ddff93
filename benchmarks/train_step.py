"""A forward and a backward pass of the example's block, by the wall clock and by peak memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import timing
from benchmarks.cases.inputs import DEVICE
from benchmarks.checks import WrongOutputError
from benchmarks.contender import describe
from benchmarks.results import WallTiming
from benchmarks.timing import Function
from benchmarks.workers import Job, Steps

TOKENS = 4096


class TrainStepJob(Job):
    name = "train_step"

    def __init__(self, ours_only: bool) -> None:
        self._ours_only = ours_only
        self._steps: dict[str, Callable[[], dict[str, Tensor]]] = {}
        self._failures: dict[str, str] = {}

    def prepare(self) -> Steps:
        # Not at the top: the first-call job must set its cache folder before the package is imported.
        from examples import llama_block as llama

        torch.manual_seed(0)
        block = llama.Block(llama.LLAMA_3_8B, DEVICE)
        twin = llama.Twin(block)
        x, residual, angles = llama.random_inputs(llama.LLAMA_3_8B, 1, TOKENS, DEVICE)
        leaves = {"x": x.requires_grad_(), "residual": residual.requires_grad_(), **dict(block.named_parameters())}
        upstream = torch.randn_like(x), torch.randn_like(x)

        def step(model: Function) -> dict[str, Tensor]:
            gradients = torch.autograd.grad(model(x, residual, angles), list(leaves.values()), upstream)
            return dict(zip(leaves, gradients, strict=True))

        models: dict[str, Function] = {
            "ours eager": block,
            "twin eager": twin,
            "ours compiled": torch.compile(block, fullgraph=True, dynamic=False),
            "twin compiled": torch.compile(twin, fullgraph=True, dynamic=False),
        }
        if not self._ours_only:
            models["ours, plain autograd"] = partial(_plain_block, block)
            models["Liger"] = partial(_liger_block, block)
        expected = step(twin)
        for name, model in models.items():
            try:
                _check_gradients(step(model), expected, llama.TOLERANCES["bf16"])
                self._steps[name] = partial(step, model)
            except Exception as error:
                self._failures[name] = describe(error)
        del expected
        torch.cuda.empty_cache()
        return iter(())

    def measure(self) -> Steps:
        times = timing.wall_microseconds(self._steps, (), calls=4, rounds=15, wait_for_gpu=True)
        peaks = {name: timing.peak_bytes(step) for name, step in self._steps.items()}
        note = f"{TOKENS} tokens; peaks are beyond the {torch.cuda.memory_allocated() >> 20} MiB held between steps"
        torch.cuda.empty_cache()
        yield WallTiming(self.name, times, self._failures, note, peaks)


def _plain_block(block: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
    """The twin with our ops and no other change, which shows how much of the gain is theirs."""
    activations, residual = block.mlp_activations(*inputs)
    return F.linear(activations, block.down), residual


def _liger_block(block: Any, x: Tensor, residual: Tensor, angles: Any) -> tuple[Tensor, Tensor]:
    """The twin with Liger's most fused forms of the norms, RoPE and SwiGLU."""
    from liger_kernel import ops

    from examples import llama_block as llama

    add_norm, config = ops.LigerFusedAddRMSNormFunction.apply, block.config
    head_counts = config.heads, config.kv_heads, config.kv_heads
    x, residual = add_norm(x, residual, block.attention_norm, config.eps)
    # Split token-major, so that RoPE reads the projection where it lies and its gradient is copied only once.
    q, k, v = F.linear(x, block.qkv).unflatten(-1, (-1, config.head_dim)).split(head_counts, 2)
    q, k = ops.LigerStridedRopeFunction.apply(q, k, angles.cos, angles.sin, None, 1)
    x = F.linear(llama.causal_attention(*(heads.transpose(1, 2) for heads in (q, k, v))), block.out)
    x, residual = add_norm(x, residual, block.mlp_norm, config.eps)
    # This SwiGLU's backward takes only a matrix.
    activations = ops.LigerFusedGateUpSiLUMulFunction.apply(F.linear(x.flatten(0, 1), block.gate_up))
    return F.linear(activations, block.down).view_as(x), residual


def _check_gradients(got: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> None:
    for name, want in expected.items():
        error = ((got[name] - want).norm(dtype=torch.float32) / want.norm(dtype=torch.float32)).item()
        if not error <= tolerance:
            raise WrongOutputError(f"the gradient of {name} differs from the eager twin's by {error:.3g}")
