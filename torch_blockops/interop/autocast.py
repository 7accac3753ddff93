"""Autocast mixes dtypes in ways that its user never wrote, so under it a pair that an op would refuse is widened.

`nvfp4_linear` is a matrix product, and takes autocast's dtype as `F.linear` does. Nothing else is cast: the ops
compute in fp32 whatever comes, and a cast would only add a pass over memory.
"""

import functools
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from torch_blockops._compat import never_traced
from torch_blockops.ops.registry import OPS

_LIBRARY = torch.library.Library("blockops", "IMPL")
_MIXABLE = torch.bfloat16, torch.float16, torch.float32
_AFTER_AUTOCAST = torch._C._dispatch_keyset_full_after(DispatchKey.AutocastCPU)
_PRODUCT = torch.ops.blockops.nvfp4_linear.default
# Whether the first of a pair is widened too. An fp32 residual goes with any x.
_PAIRS = {("x", "residual"): False, ("gate", "up"): True, ("q", "k"): True}
_WIDENS_FIRST = {
    op: _PAIRS[pair]
    for op in OPS
    if (pair := tuple(each.name for each in op._schema.arguments[:2])) in _PAIRS
    and not (op._schema.is_mutable or op._opname.endswith("_backward"))
}


def with_casts(op: OpOverload, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if op is _PRODUCT and getattr(args[0], "dtype", None) in _MIXABLE:
        return args[0].to(torch.get_autocast_dtype("cuda" if args[0].is_cuda else "cpu")), *args[1:]
    if op in _WIDENS_FIRST:
        first, second = getattr(args[0], "dtype", None), getattr(args[1], "dtype", None)
        if first is not second and first in _MIXABLE and second in _MIXABLE:
            return args[0].float() if _WIDENS_FIRST[op] else args[0], args[1].float(), *args[2:]
    return args


@never_traced
def _kernel(op: OpOverload, keyset: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    # Autocast stays on for the thread, so the call is recorded in the state in which it will be repeated.
    return op.redispatch(keyset & _AFTER_AUTOCAST, *with_casts(op, args), **kwargs)


for _op in (*_WIDENS_FIRST, _PRODUCT):
    for _key in ("AutocastCPU", "AutocastCUDA"):
        _LIBRARY.impl(_op, functools.partial(_kernel, _op), _key, with_keyset=True)
