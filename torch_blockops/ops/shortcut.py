"""Lets the typed functions skip the dispatcher when it would do nothing but call the CUDA implementation.

Its round trip through C++ is a third of a small call's host time, which is what bounds eager decoding.
"""

from typing import Any

import torch
from torch import Tensor

from torch_blockops.ops.registry import CUDA_IMPLEMENTATIONS

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str, torch.dtype})
# Dispatch modes, function transforms and tracers each add a key to the thread's own.
_BACKEND_SELECT = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
_USUAL_KEYS = _BACKEND_SELECT.raw_repr(), _BACKEND_SELECT.add(torch._C.DispatchKey.ADInplaceOrView).raw_repr()


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    op = getattr(torch.ops.blockops, name).default
    if (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, (*args, *kwargs.values())))
        or not getattr(args[0], "is_cuda", False)
        or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args))
        or torch._C._dispatch_tls_local_include_set().raw_repr() not in _USUAL_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._autograd._profiler_enabled()
    ):
        return op(*args, **kwargs)
    return CUDA_IMPLEMENTATIONS[name].call_if_known(op, args, kwargs)
