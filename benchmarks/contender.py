"""One way to compute a case: one of our ops, or a peer's."""

import pkgutil
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import Function


@dataclass(frozen=True)
class Contender:
    name: str
    call: Function
    """Takes what `source` names, if anything, and then the case's inputs. Returns the outputs in our op's order."""
    source: str | None = None
    """`module:name`. It is imported late, so that a missing library costs only its own entries."""
    compiled: bool = False
    in_place: bool = False
    arrange: Function | None = None
    """Turns the case's inputs into the layout that suits this contender best. It is not timed."""
    tuned_kernels: int = 0
    """How many Triton kernels it tunes on its first call, each over dozens of compiles."""
    on_request: bool = False
    """Slow to build, and so left to `--all-peers`."""
    around: Function | None = None
    """Takes the loaded function and the inputs, and adds what cannot be compiled with it, such as a backward pass."""

    def load(self) -> Function:
        call = self.call
        if self.compiled:
            # Cases share code objects. With fullgraph, passing the limit raises and never goes eager.
            torch._dynamo.config.recompile_limit = 256
            call = torch.compile(call, dynamic=False, fullgraph=True)
        if self.source:
            call = partial(call, pkgutil.resolve_name(self.source))
        return partial(self.around, call) if self.around else call

    def arguments(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(self.arrange(*inputs)) if self.arrange else inputs


def ours(op: str, call: Function) -> Contender:
    return Contender(op, call, f"torch_blockops:{op}", in_place=op.endswith("_inplace"))


def describe(error: BaseException) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
