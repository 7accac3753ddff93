"""Turns a schema and a `Call` into an operator: fake, reference, CUDA and autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from torch_blockops import gpu
from torch_blockops.ops.replay import MISS, Replayer

_LIBRARY = torch.library.Library("blockops", "DEF")
OPS: list[torch._ops.OpOverload] = []
# By op: makes the `Call` for its arguments.
CHECKERS: dict[str, Callable[..., "Call"]] = {}
_REPLAYERS: dict[str, Replayer] = {}

Outputs = Tensor | tuple[Tensor, ...] | None
Gradients = Sequence[Tensor | None]


class Backward(NamedTuple):
    """`formula(needs_grad, *saved, *grad_outputs)` gives the gradients of the op's leading arguments.

    An unused output's gradient is None. Autograd rounds each result to its argument's dtype.
    """

    formula: Callable[..., Gradients]
    saved: Sequence[Tensor | None]
    constant_outputs: Sequence[Tensor] = ()


class Call:
    """One call of an op. Making it checks the arguments, so every path refuses the same things before it writes."""

    device: torch.device
    dtype: torch.dtype

    def allocate(self) -> Outputs:
        raise NotImplementedError

    def reference(self) -> Outputs:
        raise NotImplementedError

    def launch(self, outputs: Any) -> Any:
        """Fill what `allocate` returned, and pass on the kernel's account of its launch."""
        raise NotImplementedError

    def run_on_cuda(self) -> tuple[Outputs, Any]:
        """Return the outputs, and the launch if that was all it took."""
        if self.dtype is torch.float64 or not gpu.runs_kernels(self.device.index):
            return self.reference(), None
        outputs = self.allocate()
        return outputs, self.launch(outputs)

    def backward(self, outputs: Any) -> Backward:
        raise NotImplementedError


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Outputs], bind: Callable[..., Call], *args: Any) -> Outputs:
        outputs = run(*args)
        ctx.formula, saved, constant_outputs = bind(*args).backward(outputs)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*constant_outputs)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad[2:]
        used = any(grad is not None for grad in grad_outputs)
        grads = ctx.formula(needs_grad, *ctx.saved_tensors, *grad_outputs) if used else ()
        return (None, None, *grads, *[None] * len(needs_grad))[: 2 + len(needs_grad)]


class _RecordedInTransform(torch.autograd.function._SingleLevelFunction):
    """`torch.func` sends an op to autograd once for each nested `grad`, and each visit records for that one alone."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Outputs], *args: Any) -> Outputs:
        def run_for_outer_transforms(*args: Any) -> Outputs:
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                return run(*args)

        return _Recorded.forward(ctx, run_for_outer_transforms, *args)

    backward = staticmethod(_Recorded.backward)


def _record(*args: Any) -> Outputs:
    if not torch._C._are_functorch_transforms_active():
        return _Recorded.apply(*args)
    with enable_single_level_autograd_function():
        return _RecordedInTransform.apply(*args)  # type: ignore[attr-defined]


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call an op with all its arguments. A repeated CUDA call skips the dispatcher, unless something is watching."""
    if not (
        torch.compiler.is_compiling()
        or torch._C._has_torch_function(args)
        or torch.autograd.profiler._is_profiler_enabled
    ):
        outputs = _REPLAYERS[name].replay(args, kwargs)
        if outputs is not MISS:
            return outputs
    return getattr(torch.ops.blockops, name).default(*args, **kwargs)


def never_traced(kernel: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Where Dynamo skips a caller's frame, it would compile the frames below. This stops that at no cost a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def _has_tangent(args: Sequence[Any]) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None for argument in args
    )


def define(schema: str, make_call: Callable[..., Call], *, differentiable: bool = True) -> None:
    """Register an op. `make_call` takes its name and then its arguments, and repeats the schema's defaults."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.blockops, name).default
    required = {place: each.name for place, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor"}

    def bind(*args: Any, **kwargs: Any) -> Call:
        # The dispatcher lets None through as an undefined tensor.
        for place, argument in required.items():
            if args[place] is None:
                raise TypeError(f"blockops.{name}: {argument} is None, but must be a tensor")
        return make_call(name, *args, **kwargs)

    OPS.append(op)
    CHECKERS[name] = bind

    replayer = _REPLAYERS[name] = Replayer(op._schema)

    def reference(*args: Any, **kwargs: Any) -> Outputs:
        return bind(*args, **kwargs).reference()

    def first_on_cuda(*args: Any, **kwargs: Any) -> Outputs:
        outputs, launch = bind(*args, **kwargs).run_on_cuda()
        if launch is not None:
            replayer.record(args, kwargs, outputs, launch)
        torch.autograd.graph.increment_version([args[place] for place in replayer.mutated])
        return outputs

    def cuda(*args: Any, **kwargs: Any) -> Outputs:
        outputs = replayer.replay(args, kwargs)
        return first_on_cuda(*args, **kwargs) if outputs is MISS else outputs

    def below_autograd(keyset: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Outputs:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *args, **kwargs)

    # Written out because `register_autograd` refuses ops that mutate, and always takes a second trip through the
    # dispatcher, which costs a small call about as much host time as its launch.
    def first_with_autograd(keyset: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Outputs:
        if _has_tangent(args) and (differentiable or replayer.mutated or name.endswith("_backward")):
            raise NotImplementedError(f"blockops.{name} has no forward-mode derivative; use backward mode")
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            if replayer.mutated:
                raise RuntimeError(
                    f"blockops.{name}: an input requires grad, but an in-place op has no gradient; "
                    f"call {name.removesuffix('_inplace')}, or use torch.no_grad()"
                )
            if differentiable:
                run = functools.partial(below_autograd, keyset, **kwargs)
                return _record(run, functools.partial(bind, **kwargs), *args)
        elif (keyset & torch._C._after_autograd_keyset).highestPriorityTypeId() == torch._C.DispatchKey.CUDA:
            # Called from here, it records the thread's dispatch keys as the next such call will have them.
            return first_on_cuda(*args, **kwargs)
        outputs = below_autograd(keyset, *args, **kwargs)
        if replayer.mutated:
            # A wrapper such as DTensor has a version of its own, which the kernel never sees.
            torch.autograd.graph.increment_version([args[place] for place in replayer.mutated])
        return outputs

    def autograd(keyset: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Outputs:
        outputs = replayer.replay(args, kwargs)
        return first_with_autograd(keyset, *args, **kwargs) if outputs is MISS else outputs

    _LIBRARY.impl(name, never_traced(reference), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, never_traced(cuda), "CUDA")
    _LIBRARY.impl(name, never_traced(autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(op, lambda *args, **kwargs: bind(*args, **kwargs).allocate(), lib=_LIBRARY)
