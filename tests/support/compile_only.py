"""Takes an op down its CUDA path on CPU tensors, up to the launch, so that kernels compile without a GPU."""

import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cute_kernels.runtime import cache, device
from torch_blockops import gpu
from torch_blockops.ops import registry


def forget_plans():
    for name, module in list(sys.modules.items()):
        if name.startswith("cute_kernels.") and hasattr(module, "_plan"):
            module._plan.cache_clear()


class _LaunchOnTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return registry.CHECKERS[op.overloadpacket.__name__](*args, **kwargs).run_on_cuda()[0]


def kernels_of(name, args, kwargs, capability=90):
    """The kernels that this call would launch on such a GPU."""
    with (
        mock.patch.object(device, "architecture", return_value=device.Architecture(capability)),
        mock.patch.object(device, "multiprocessors", return_value=132),
        mock.patch.object(device, "run"),
        mock.patch.object(gpu, "runs_kernels", return_value=True),
        mock.patch.object(cache, "load") as load,
        _LaunchOnTheCpu(),
    ):
        forget_plans()
        try:
            getattr(torch.ops.blockops, name)(*args, **kwargs)
        finally:
            forget_plans()
    return [asked.args[0] for asked in load.call_args_list]
