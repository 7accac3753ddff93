"""A LLaMA-3 decoder block on torch-blockops, in bf16, FP8 and NVFP4, beside its plain PyTorch twin.

Run it with no arguments. It compiles every mode, lists the ops in each graph and compares each with the twin.
A block takes and returns the residual stream as a pair that is yet to be added, so that every add fuses with a norm.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C._functorch import is_legacy_batchedtensor

import torch_blockops as ops

# Relative errors against the bf16 twin. Four bits cost a tenth of a projection's operand, and that compounds.
TOLERANCES = {"bf16": 0.03, "fp8": 0.18, "nvfp4": 0.4, "nvfp4 weights": 0.36}


class Angles(NamedTuple):
    """A model makes these once for all its layers: a value a pair for our op, and a value a column for the twin."""

    cos: Tensor
    sin: Tensor
    full_cos: Tensor
    full_sin: Tensor


Stream = tuple[Tensor, Tensor]
Inputs = tuple[Tensor, Tensor, Angles]


@dataclass(frozen=True)
class Config:
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float = 1e-5
    rope_base: float = 500000.0


LLAMA_3_8B = Config(hidden=4096, mlp=14336, heads=32, kv_heads=8, head_dim=128)
SMALL = Config(hidden=256, mlp=896, heads=8, kv_heads=2, head_dim=32)


class Block(nn.Module):
    """The block on our ops, with random weights."""

    def __init__(self, config: Config, device: str, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.config = config

        def normal(*shape: int, mean: float = 0.0, std: float) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype).normal_(mean, std))

        def projection(outputs: int, inputs: int) -> nn.Parameter:
            return normal(outputs, inputs, std=inputs**-0.5)

        # Norm weights of all ones would hide a norm that ignores them.
        self.attention_norm = normal(config.hidden, mean=1.0, std=0.25)
        self.qkv = projection((config.heads + 2 * config.kv_heads) * config.head_dim, config.hidden)
        self.out = projection(config.hidden, config.heads * config.head_dim)
        self.mlp_norm = normal(config.hidden, mean=1.0, std=0.25)
        self.gate_up = projection(2 * config.mlp, config.hidden)
        self.down = projection(config.hidden, config.mlp)

    def forward(self, x: Tensor, residual: Tensor, angles: Angles) -> Stream:
        learning = torch.is_grad_enabled() and self.gate_up.requires_grad
        activations, residual = (self.training_activations if learning else self.mlp_activations)(x, residual, angles)
        return F.linear(activations, self.down), residual

    def mlp_activations(self, x: Tensor, residual: Tensor, angles: Angles) -> Stream:
        x, residual = ops.fused_add_rms_norm(x, residual, self.attention_norm, self.config.eps)
        x = F.linear(self.attend(F.linear(x, self.qkv), angles), self.out)
        x, residual = ops.fused_add_rms_norm(x, residual, self.mlp_norm, self.config.eps)
        return ops.swiglu(*F.linear(x, self.gate_up).chunk(2, -1)), residual

    def attend(self, qkv: Tensor, angles: Angles) -> Tensor:
        q, k, v = split_heads(qkv, self.config)
        q, k = ops.apply_rope_table(q, k, angles.cos, angles.sin, interleaved=False)
        return causal_attention(q, k, v)

    def training_activations(self, x: Tensor, residual: Tensor, angles: Angles) -> Stream:
        """`mlp_activations`, arranged so that autograd keeps and copies less."""
        config, eps = self.config, self.config.eps
        widths = [heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]
        x, residual = ops.fused_add_rms_norm(x, residual, self.attention_norm, eps)
        q, k, v = (
            part.unflatten(-1, (-1, config.head_dim)).transpose(1, 2)
            for part in SplitProjection.apply(x, self.qkv, widths, residual, self.attention_norm, eps)
        )
        q, k = ops.apply_rope_table(q, k, angles.cos, angles.sin, interleaved=False)
        x = F.linear(causal_attention(q, k, v), self.out)
        x, residual = ops.fused_add_rms_norm(x, residual, self.mlp_norm, eps)
        gate, up = SplitProjection.apply(x, self.gate_up, [config.mlp] * 2, residual, self.mlp_norm, eps)
        return ops.swiglu(gate, up), residual


class SplitProjection(torch.autograd.Function):
    """`F.linear(y, weight).split(widths, -1)`, where `y` is the RMSNorm of `h`.

    Autograd would concatenate the parts' gradients, hold all the parts for as long as it needs one, and save `y`.
    Here each part has its own products, and `y` is made again from `h`, which the norm saves anyway.
    """

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, weight: Tensor, widths: list[int], h: Tensor, norm_weight: Tensor, eps: float
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(weight, h, norm_weight)
        ctx.widths, ctx.eps = widths, eps
        return tuple(F.linear(y, part) for part in weight.split(widths))

    @staticmethod
    def backward(ctx: Any, *grad_parts: Tensor) -> tuple[Tensor | None, ...]:
        weight, h, norm_weight = ctx.saved_tensors
        grads = [grad.reshape(-1, grad.shape[-1]) for grad in grad_parts]
        # The casts do nothing, except after a forward pass under autocast.
        weight = weight.to(grads[0].dtype)
        # With dynamic shapes Dynamo fails on a float default that it first meets in a backward, so that one is given.
        y = ops.rms_norm(h, norm_weight, ctx.eps, weight_offset=0.0).flatten(0, -2).to(weight.dtype)
        # Inductor turns a cat into `out=`, but `out=` into a copy. Second derivatives and batches refuse `out=`.
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or is_legacy_batchedtensor(grads[0]):
            grad_weight = torch.cat([grad.T @ y for grad in grads])
        else:
            grad_weight = torch.empty_like(weight)
            for grad, rows in zip(grads, grad_weight.split(ctx.widths), strict=True):
                torch.mm(grad.T, y, out=rows)
        parts = weight.split(ctx.widths)
        grad_y = grads[0] @ parts[0]
        for grad, part in zip(grads[1:], parts[1:], strict=True):
            grad_y.addmm_(grad, part)
        return grad_y.view(h.shape), grad_weight, None, None, None, None


class FP8Linear(nn.Module):
    """A projection whose weight is quantized once, in tiles of 128 x 128."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.scales = map(nn.Buffer, ops.quantize_fp8(weight.detach(), block="128x128"))
        self.dtype = weight.dtype

    def forward(self, data: Tensor, scales: Tensor) -> Tensor:
        return ops.fp8_linear(data, scales, self.weight, self.scales, dtype=self.dtype)


class FP8Block(nn.Module):
    """The same block for inference, with FP8 GEMMs. cuBLAS reads the fused ops' column scales as they lie."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block
        self.qkv, self.out, self.gate_up, self.down = map(FP8Linear, (block.qkv, block.out, block.gate_up, block.down))

    def forward(self, x: Tensor, residual: Tensor, angles: Angles) -> Stream:
        block, eps = self.block, self.block.config.eps
        data, scales, residual = ops.fused_add_rms_norm_fp8(
            x, residual, block.attention_norm, eps, scale_layout="column"
        )
        x = block.attend(self.qkv(data, scales), angles)
        x = self.out(*ops.quantize_fp8(x, scale_layout="column"))

        data, scales, residual = ops.fused_add_rms_norm_fp8(x, residual, block.mlp_norm, eps, scale_layout="column")
        gate, up = self.gate_up(data, scales).chunk(2, -1)
        return self.down(*ops.swiglu_fp8(gate, up, scale_layout="column")), residual


class NVFP4Block(nn.Module):
    """The same block for inference, with the input of every projection quantized to NVFP4."""

    def __init__(self, block: Block, calibration: Inputs) -> None:
        super().__init__()
        self.block = block
        with torch.no_grad():
            # A norm's weight bounds its output. SwiGLU has no bound, so it takes a sample's, with room to spare.
            self.attention_scale = nn.Buffer(ops.norm_global_scale(block.attention_norm))
            self.mlp_scale = nn.Buffer(ops.norm_global_scale(block.mlp_norm))
            self.swiglu_scale = nn.Buffer(4 * ops.nvfp4_global_scale(block.mlp_activations(*calibration)[0]))

    def forward(self, x: Tensor, residual: Tensor, angles: Angles) -> Stream:
        block, eps = self.block, self.block.config.eps
        data, scales, residual = ops.fused_add_rms_norm_nvfp4(
            x, residual, block.attention_norm, self.attention_scale, eps
        )
        x = block.attend(nvfp4_linear(data, scales, self.attention_scale, block.qkv), angles)
        out_scale = ops.nvfp4_global_scale(x)
        data, scales = ops.quantize_nvfp4(x, out_scale)
        x = nvfp4_linear(data, scales, out_scale, block.out)

        data, scales, residual = ops.fused_add_rms_norm_nvfp4(x, residual, block.mlp_norm, self.mlp_scale, eps)
        gate, up = nvfp4_linear(data, scales, self.mlp_scale, block.gate_up).chunk(2, -1)
        data, scales = ops.swiglu_nvfp4(gate, up, self.swiglu_scale)
        return nvfp4_linear(data, scales, self.swiglu_scale, block.down), residual


def nvfp4_linear(data: Tensor, scales: Tensor, global_scale: Tensor, weight: Tensor) -> Tensor:
    """Hopper has no FP4 tensor cores, so this decodes its input and multiplies in bf16."""
    return F.linear(ops.dequantize_nvfp4(data, scales, global_scale, dtype=weight.dtype), weight)


class NVFP4WeightsBlock(nn.Module):
    """The same block with NVFP4 weights and unquantized inputs, which is the fastest mode for a few tokens."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block
        weights = block.qkv, block.out, block.gate_up, block.down
        self.qkv, self.out, self.gate_up, self.down = map(nvfp4_projection, weights)

    def forward(self, x: Tensor, residual: Tensor, angles: Angles) -> Stream:
        block, eps = self.block, self.block.config.eps
        x, residual = ops.fused_add_rms_norm(x, residual, block.attention_norm, eps)
        x = self.out(block.attend(self.qkv(x), angles))
        x, residual = ops.fused_add_rms_norm(x, residual, block.mlp_norm, eps)
        return self.down(ops.swiglu(*self.gate_up(x).chunk(2, -1))), residual


def nvfp4_projection(weight: nn.Parameter) -> nn.Module:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = weight
    return ops.nn.NVFP4Linear.from_linear(linear)


class Twin(nn.Module):
    """The block in plain PyTorch, on the same weights."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.config = block.config
        self.attention_norm, self.qkv, self.out = block.attention_norm, block.qkv, block.out
        self.mlp_norm, self.gate_up, self.down = block.mlp_norm, block.gate_up, block.down

    def forward(self, x: Tensor, residual: Tensor, angles: Angles) -> Stream:
        residual = x + residual
        x = F.rms_norm(residual, (self.config.hidden,), self.attention_norm, self.config.eps)
        q, k, v = split_heads(F.linear(x, self.qkv), self.config)
        cos, sin = angles.full_cos, angles.full_sin
        q, k = q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin
        residual = F.linear(causal_attention(q, k, v), self.out) + residual

        x = F.rms_norm(residual, (self.config.hidden,), self.mlp_norm, self.config.eps)
        gate, up = F.linear(x, self.gate_up).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.down), residual


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def split_heads(qkv: Tensor, config: Config) -> tuple[Tensor, ...]:
    """q, k and v as [batch, heads, tokens, head_dim] views of the projection."""
    batch, tokens, _ = qkv.shape
    heads = qkv.view(batch, tokens, -1, config.head_dim).transpose(1, 2)
    return heads.split_with_sizes((config.heads, config.kv_heads, config.kv_heads), 1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


def random_inputs(config: Config, batch: int, tokens: int, device: str, dtype: torch.dtype = torch.bfloat16) -> Inputs:
    """A stream as small as embeddings are, and the angles of its positions."""
    x, residual = (0.05 * torch.randn(batch, tokens, config.hidden, device=device, dtype=dtype) for _ in range(2))
    inv_freq = config.rope_base ** -(torch.arange(0, config.head_dim, 2, device=device) / config.head_dim)
    angles = torch.outer(torch.arange(tokens, device=device), inv_freq)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return x, residual, Angles(cos, sin, cos.repeat(1, 2), sin.repeat(1, 2))


def relative_error(got: Stream, expected: Stream, inputs: Inputs) -> float:
    """The worse of the errors in what attention and the MLP add. The stream that passes through would dilute them."""
    passed_through = (inputs[0] + inputs[1]).float()
    branches = [(got[0].float(), expected[0].float()), (got[1] - passed_through, expected[1] - passed_through)]
    return torch.stack([(ours - twin).norm() / twin.norm() for ours, twin in branches]).max().item()


def compile_and_list_ops(block: nn.Module, backend: str) -> tuple[Callable[..., Stream], list[str]]:
    """The list fills on the first call."""
    found: list[str] = []

    def record_and_compile(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Any:
        targets = (str(node.target) for node in graph.graph.nodes)
        found.extend(target.split(".")[1] for target in targets if target.startswith("blockops."))
        return torch._dynamo.lookup_backend(backend)(graph, example_inputs)

    return torch.compile(block, fullgraph=True, backend=record_and_compile), found


def print_timings(blocks: dict[str, Callable[..., Stream]], inputs: Inputs, rounds: int = 10, calls: int = 5) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in blocks}
    for _ in range(rounds):  # They take turns, since the card slows as it warms.
        for name, block in blocks.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                block(*inputs)
            torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) / calls)
    for name, samples in seconds.items():
        print(f"{name:24}{statistics.median(samples) * 1e3:7.2f} ms")


@torch.inference_mode()
def main() -> int:
    if torch.cuda.is_available():
        device, config, tokens, backend = "cuda", LLAMA_3_8B, 4096, "inductor"
        print(f"LLaMA-3-8B's sizes and {tokens} tokens on {torch.cuda.get_device_name()}.")
    else:
        # On a CPU, Inductor would need a C++ compiler.
        device, config, tokens, backend = "cpu", SMALL, 64, "aot_eager"
        print("No GPU: small sizes, and the ops ran their plain-PyTorch reference, not the CuTe kernels.")
    print("In nvfp4 mode each projection decodes its input and multiplies in bf16, as Hopper has no FP4 tensor cores.")

    torch.manual_seed(0)
    block = Block(config, device)
    calibration = random_inputs(config, 1, tokens, device)
    modes = {"bf16": block, "fp8": FP8Block(block), "nvfp4": NVFP4Block(block, calibration)}
    modes["nvfp4 weights"] = NVFP4WeightsBlock(block)
    twin = Twin(block)
    inputs = random_inputs(config, 1, tokens, device)
    expected = twin(*inputs)

    timed: dict[str, Callable[..., Stream]] = {}
    passed = True
    for mode, module in modes.items():
        compiled, found = compile_and_list_ops(module, backend)
        error = relative_error(compiled(*inputs), expected, inputs)
        within = error <= TOLERANCES[mode]
        passed &= within
        print(f"\n{mode}: blockops in the compiled graph: {', '.join(found)}")
        print(f"{mode}: error against the twin {error:.4f}, {'within' if within else 'ABOVE'} {TOLERANCES[mode]}")
        timed |= {f"{mode} eager": module, f"{mode} compiled": compiled}
    if device == "cuda":
        print()
        print_timings(timed | {"twin eager": twin, "twin compiled": torch.compile(twin, fullgraph=True)}, inputs)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
