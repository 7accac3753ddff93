from torch import Tensor

from torch_blockops.ops.registry import call


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, computed in fp32 and rounded once.

    `gate` and `up` share a shape and dtype. The halves of a fused projection are read where they lie.
    """
    return call("swiglu", gate, up)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `gelu(gate, approximate="tanh") * up`, as Gemma has it. Otherwise it is like `swiglu`."""
    return call("geglu", gate, up)
