"""Every private PyTorch name that this package uses, and what happens when a release drops it."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.nn.modules import module as torch_module

Op = Any  # `torch.ops.blockops.<name>.default`


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


# The replay of repeated CUDA calls needs all of these. Without one, every call is checked and planned anew.

MISSING_FOR_REPLAY: list[str] = []


def _for_replay(path: str) -> Any:
    found = _find(path)
    if found is None:
        MISSING_FOR_REPLAY.append(path.replace(":", "."))
    return found


TensorGuards = _for_replay("torch:_C._dynamo.guards.TensorGuards")
# What Inductor's generated code allocates with. It takes half the time of `torch.empty`, on the current device.
empty_strided_cuda = _for_replay("torch:_C._dynamo.guards._empty_strided_cuda")
current_device = _for_replay("torch:_C._cuda_getDevice")
current_raw_stream = _for_replay("torch:_C._cuda_getCurrentRawStream")
_dispatch_mode_count = _for_replay("torch:_C._len_torch_dispatch_stack")
_saved_tensors_hooks = _find("torch:_C._autograd._top_saved_tensors_default_hooks")
_TELLS_DUAL_LEVEL = _for_replay("torch.autograd.forward_ad:_current_level") is not None
_for_replay("torch.autograd.profiler:_is_profiler_enabled")


def is_watched(by_profiler_too: bool) -> bool:
    """Tensor guards overlook tangents, the dispatch modes that tracers use, and the profiler."""
    return (
        _dispatch_mode_count() or forward_ad._current_level >= 0 or (by_profiler_too and profiler._is_profiler_enabled)
    )


def has_dispatch_mode() -> bool:
    return _dispatch_mode_count is None or _dispatch_mode_count() > 0


def is_checkpointed() -> bool:
    """In either pass of non-reentrant checkpointing."""
    hooks = _saved_tensors_hooks and _saved_tensors_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def may_have_tangents() -> bool:
    return not _TELLS_DUAL_LEVEL or forward_ad._current_level >= 0


# Each of these has a slower stand-in made of public names.


def _any_requires_grad(*args: Any) -> bool:
    return any(
        _any_requires_grad(*each) if isinstance(each, list) else isinstance(each, Tensor) and each.requires_grad
        for each in args
    )


any_requires_grad: Callable[..., bool] = _find("torch:_C._any_requires_grad") or _any_requires_grad
skipping_autograd = _find("torch:_C._AutoDispatchBelowAutograd") or contextlib.nullcontext
_AFTER_AUTOGRAD = _find("torch:_C._after_autograd_keyset")


def after_first_key(keyset: torch.DispatchKeySet) -> torch.DispatchKeySet:
    return keyset.remove(keyset.highestPriorityTypeId())


def after_autograd(keyset: torch.DispatchKeySet) -> torch.DispatchKeySet:
    return after_first_key(keyset) if _AFTER_AUTOGRAD is None else keyset & _AFTER_AUTOGRAD


def never_traced(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Where Dynamo skips a caller's frame, it would compile the frames below. This stops that at no cost a call."""
    try:
        frames = _find("torch:_C._dynamo.eval_frame")
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(kernel)
    return kernel


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, which would import Dynamo. Without the mark, Dynamo traces into it."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# `torch.func.grad` of an op needs these. Without one, PyTorch refuses that transform, and plain autograd still works.

SingleLevelFunction: Any = _find("torch.autograd.function:_SingleLevelFunction") or object
allowing_single_level_functions = _find("torch._functorch.utils:enable_single_level_autograd_function")
set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
in_transform: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active") or (lambda: False)
RECORDS_IN_TRANSFORMS = bool(
    SingleLevelFunction is not object and allowing_single_level_functions and set_forward_grad_enabled
)


# Attributes that `torch.library`, `torch.fx` and `torch.nn` rest on themselves, and to which there is no other way.


def schema_of(op: Op) -> torch.FunctionSchema:
    return op._schema


def schemas_of(packet: Any) -> Iterable[torch.FunctionSchema]:
    return packet._schemas.values()


def version_of(tensor: Tensor) -> int:
    return tensor._version


def is_erased(node: Any) -> bool:
    return node._erased


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def forward_hooks(module: torch.nn.Module) -> tuple[Mapping[int, Any], Mapping[int, Any]]:
    """Those before its `forward`, and those after."""
    return module._forward_pre_hooks, module._forward_hooks


def pre_hooks(module: torch.nn.Module) -> tuple[Any, ...]:
    """All that run before its `forward`, with the global ones."""
    own, shared = module._forward_pre_hooks, torch_module._global_forward_pre_hooks
    return (*shared.values(), *own.values()) if own or shared else ()


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Its own or global ones, for either pass."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def has_any_hooks(module: torch.nn.Module) -> bool:
    return any(hooks for name, hooks in vars(module).items() if name.startswith("_") and name.endswith("_hooks"))


MEMBER_TABLES = "_parameters", "_buffers", "_modules"


def members(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its own parameters, buffers and children, with those that are None or repeated. These can be written to."""
    return module._parameters, module._buffers, module._modules


def has_child_source(module: str, name: str, cls: str) -> str:
    """Python text for `isinstance(module.name, cls)`, for a child. It avoids `Module.__getattr__`, which is slow."""
    return f"{name!r} not in {module}.__dict__ and isinstance({module}._modules[{name!r}], {cls})"


def with_children(module: torch.nn.Module, children: dict[str, torch.nn.Module]) -> torch.nn.Module:
    """A module that shares everything with this one but those children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=module._modules | children)
    return twin


def bare_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A module with the same class and plain attributes, but no hooks, `forward` of its own, tensors or children."""
    bare = object.__new__(type(module))
    vars(bare).update(vars(module) | vars(torch.nn.Module()))
    for name in ("forward", "_compiled_call_impl"):
        vars(bare).pop(name, None)
    return bare


# Only the trial of a model needs this. Without it, the package still imports.
TorchDispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode") or object


# These are slow to import, so each is found when it is first asked for. Without one, only the rules for DTensor, the
# notice to Inductor, the "blockops" backend or the trial of a model is lost.


class MissingPrivateName(ImportError):
    pass


_PATTERNS = "FailedMatch", "Ignored", "KeywordArg", "Match", "MatchContext", "MatchResult", "PatternExpr"
_STRATEGIES = "OpSchema", "OpStrategy", "RuntimeSchemaInfo", "TupleStrategy"
_ON_DEMAND = {
    **{name: f"torch._inductor.pattern_matcher:{name}" for name in (*_PATTERNS, "get_mutation_region_id")},
    **{name: f"torch._inductor.lowering:{name}" for name in ("constrain_to_fake_tensors", "make_fallback")},
    **{name: f"torch._inductor.lowering:{name}" for name in ("lowerings", "register_lowering")},
    "inductor_state": "torch._inductor.virtualized:V",
    **{name: f"torch._ops:{name}" for name in ("HigherOrderOperator", "OpOverload", "OpOverloadPacket")},
    **{name: f"torch.distributed.tensor._op_schema:{name}" for name in _STRATEGIES},
    **{name: f"torch.utils._pytree:{name}" for name in ("tree_leaves", "tree_map_only")},
    "FakeTensor": "torch._subclasses:FakeTensor",
    "InductorBackend": "torch:_TorchCompileInductorWrapper",
    "StridedShard": "torch.distributed.tensor.placement_types:_StridedShard",
    "FakeTensorMode": "torch._subclasses:FakeTensorMode",
    "functorch_config": "torch._functorch:config",
    "disable_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "dynamo_config": "torch._dynamo:config",
    "expand_to_full_mesh_op_strategy": "torch.distributed.tensor._ops.utils:expand_to_full_mesh_op_strategy",
    "register_bytecode_hook": "torch._dynamo.convert_frame:register_bytecode_hook",
    "register_op_strategy": "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator.register_op_strategy",
    "remove_from_cache": "torch._dynamo.eval_frame:remove_from_cache",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (found := _find(_ON_DEMAND[name])) is None:
        raise MissingPrivateName(f"blockops: PyTorch {torch.__version__} has no {_ON_DEMAND[name].replace(':', '.')}")
    return globals().setdefault(name, found)
