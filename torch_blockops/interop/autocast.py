"""Runs the casts that ops declare, when autocast is on."""

import functools
from typing import Any

import torch

from torch_blockops import _compat
from torch_blockops.ops.casts import Args
from torch_blockops.ops.registry import DEFINITIONS, Definition

_LIBRARY = torch.library.Library("blockops", "IMPL")


def with_casts(definition: Definition, args: Args) -> Args:
    device_type = "cuda" if getattr(args[0], "is_cuda", False) else "cpu"
    if definition.autocast is None or not torch.is_autocast_enabled(device_type):
        return args
    return definition.autocast(args, torch.get_autocast_dtype(device_type))


@_compat.never_traced
def _kernel(definition: Definition, keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    # Autocast stays on for the thread, so the call is recorded in the state in which it will be repeated.
    return definition.op.redispatch(_compat.after_first_key(keyset), *with_casts(definition, args), **kwargs)


for _definition in DEFINITIONS:
    for _key in ("AutocastCPU", "AutocastCUDA") if _definition.autocast else ():
        _LIBRARY.impl(_definition.op, functools.partial(_kernel, _definition), _key, with_keyset=True)
