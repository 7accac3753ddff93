"""Turns a schema and a `Call` into an operator: fake, reference, CUDA and autograd."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_blockops import _compat, gpu
from torch_blockops.ops.casts import Casts
from torch_blockops.ops.parallelism import Parallelism
from torch_blockops.ops.replay import MISS, Replayer
from torch_blockops.ops.signature import Signature

_LIBRARY = torch.library.Library("blockops", "DEF")
DEFINITIONS: list["Definition"] = []
# By op: makes the `Call` for its arguments.
CHECKERS: dict[str, Callable[..., "Call"]] = {}
_REPLAYERS: dict[str, Replayer] = {}

Outputs = Tensor | tuple[Tensor, ...] | None
Gradients = Sequence[Tensor | None]


class Derivative(enum.Enum):
    # `Call.backward` gives it.
    FORMULA = enum.auto()
    # `Call.reference` is made of differentiable ops, and runs in the op's place while autograd records.
    COMPOSED = enum.auto()
    # The outputs are constants to autograd, as codes, scales and indices are.
    ZERO = enum.auto()
    # The op is part of a formula that never runs it while autograd records. A tangent can still reach it: that raises.
    UNNEEDED = enum.auto()


class Definition(NamedTuple):
    """What `define` was told, for the rules in `interop` to read."""

    name: str
    op: _compat.Op
    signature: Signature
    parallelism: Parallelism
    autocast: Casts | None
    out_of_place: str | None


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


class _RecordedInTransform(_compat.SingleLevelFunction):
    """`torch.func` sends an op to autograd once for each nested `grad`, and each visit records for that one alone."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Outputs], *args: Any) -> Outputs:
        def run_for_outer_transforms(*args: Any) -> Outputs:
            with torch.enable_grad(), _compat.set_forward_grad_enabled(True):
                return run(*args)

        return _Recorded.forward(ctx, run_for_outer_transforms, *args)

    backward = staticmethod(_Recorded.backward)


def _record(*args: Any) -> Outputs:
    if not (_compat.in_transform() and _compat.RECORDS_IN_TRANSFORMS):
        return _Recorded.apply(*args)
    with _compat.allowing_single_level_functions():
        return _RecordedInTransform.apply(*args)


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """Call an op with all its arguments. A repeated CUDA call skips the dispatcher, unless something is watching."""
    if not torch.compiler.is_compiling():
        outputs = _REPLAYERS[name].replay(args, kwargs, True)
        if outputs is not MISS:
            return outputs
    return getattr(torch.ops.blockops, name).default(*args, **kwargs)


def _has_tangent(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_has_tangent, argument))
    return isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def define(
    schema: str,
    make_call: Callable[..., Call],
    *,
    derivative: Derivative = Derivative.FORMULA,
    parallelism: Parallelism | None = None,
    autocast: Casts | None = None,
    out_of_place: str | None = None,
) -> None:
    """Register an op.

    Args:
        make_call: takes the op's name and then its arguments, and repeats the schema's defaults.
        derivative: how autograd gets through it. An op that changes an argument refuses autograd instead.
        parallelism: how DTensor may shard it and vmap may batch it. Without one they gather and loop.
        autocast: what it casts under autocast. Without one, nothing.
        out_of_place: the op to recommend when this one cannot work in place.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.blockops, name).default
    signature = Signature(_compat.schema_of(op))
    declared, mutated = signature.schema.arguments, signature.mutated
    required = {place: each.name for place, each in enumerate(declared) if str(each.type) == "Tensor"}
    lists = {place: declared[place].name for place in signature.tensor_lists}

    def bind(*args: Any, **kwargs: Any) -> Call:
        # The dispatcher lets None through as an undefined tensor.
        for place, argument in required.items():
            if args[place] is None:
                raise TypeError(f"blockops.{name}: {argument} is None, but must be a tensor")
        for place, argument in lists.items():
            if any(element is None for element in args[place]):
                raise TypeError(f"blockops.{name}: {argument} holds None, but must hold only tensors")
        return make_call(name, *args, **kwargs)

    DEFINITIONS.append(Definition(name, op, signature, parallelism or Parallelism(), autocast, out_of_place))
    CHECKERS[name] = bind

    replayer = _REPLAYERS[name] = Replayer(signature)

    def reference(*args: Any, **kwargs: Any) -> Outputs:
        return bind(*args, **kwargs).reference()

    def first_on_cuda(*args: Any, **kwargs: Any) -> Outputs:
        outputs, launch = bind(*args, **kwargs).run_on_cuda()
        if launch is not None:
            replayer.record(args, kwargs, outputs, launch)
        torch.autograd.graph.increment_version([args[place] for place in mutated])
        return outputs

    def cuda(*args: Any, **kwargs: Any) -> Outputs:
        outputs = replayer.replay(args, kwargs)
        return first_on_cuda(*args, **kwargs) if outputs is MISS else outputs

    def below_autograd(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Outputs:
        with _compat.skipping_autograd():
            return op.redispatch(_compat.after_autograd(keyset), *args, **kwargs)

    def recorded(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Outputs:
        if mutated:
            advice = f"call {out_of_place}, or use" if out_of_place else "use"
            raise RuntimeError(
                f"blockops.{name}: an input requires grad, but an in-place op has no gradient; {advice} torch.no_grad()"
            )
        if derivative is Derivative.FORMULA:
            run = functools.partial(below_autograd, keyset, **kwargs)
            return _record(run, functools.partial(bind, **kwargs), *args)
        if derivative is Derivative.COMPOSED:
            return reference(*args, **kwargs)
        with torch.no_grad():
            return below_autograd(keyset, *args, **kwargs)

    # Written out because `register_autograd` refuses ops that mutate, and always takes a second trip through the
    # dispatcher, which costs a small call about as much host time as its launch.
    def first_with_autograd(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Outputs:
        if _compat.may_have_tangents() and _has_tangent(args):
            if derivative is Derivative.COMPOSED:
                return reference(*args, **kwargs)
            if derivative is not Derivative.ZERO or mutated:
                raise NotImplementedError(f"blockops.{name} has no forward-mode derivative; use backward mode")
        if torch.is_grad_enabled() and _compat.any_requires_grad(*args):
            return recorded(keyset, *args, **kwargs)
        if _compat.after_autograd(keyset).highestPriorityTypeId() == torch.DispatchKey.CUDA:
            # Called from here, it records the thread's dispatch keys as the next such call will have them.
            return first_on_cuda(*args, **kwargs)
        outputs = below_autograd(keyset, *args, **kwargs)
        if mutated:
            # A wrapper such as DTensor has a version of its own, which the kernel never sees.
            torch.autograd.graph.increment_version([args[place] for place in mutated])
        return outputs

    def autograd(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Outputs:
        outputs = replayer.replay(args, kwargs)
        return first_with_autograd(keyset, *args, **kwargs) if outputs is MISS else outputs

    _LIBRARY.impl(name, _compat.never_traced(reference), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, _compat.never_traced(cuda), "CUDA")
    _LIBRARY.impl(name, _compat.never_traced(autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(op, lambda *args, **kwargs: bind(*args, **kwargs).allocate(), lib=_LIBRARY)
