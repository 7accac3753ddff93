"""Makes DTensors without communication, watches their collectives, and compares a shard with a whole result."""

import torch
import torch.distributed as dist
from tensors import map_tensors
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from verify import as_tuple, assert_same_bits


class Collectives(TorchDispatchMode):
    """Lists the collectives that DTensor starts."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if function.namespace in ("_c10d_functional", "_dtensor") and function._opname[0] not in "w_":
            self.names.append(function._opname.split("_tensor")[0].removesuffix("_into"))
            if args[0].element_size() == 1:  # Gloo has no FP8.
                moved = function(args[0].view(torch.uint8), *args[1:])
                return torch.ops._c10d_functional.wait_tensor(moved).view(args[0].dtype)
        return function(*args, **(kwargs or {}))


def own_part(tensor, mesh, placements):
    for axis, placement in enumerate(placements):
        if placement.is_shard():
            tensor = tensor.chunk(mesh.size(axis), placement.dim)[mesh.get_local_rank(axis)]
    return tensor


def spread(tensor, mesh, *placements):
    local = own_part(tensor.detach(), mesh, placements).clone(memory_format=torch.contiguous_format)
    whole = dict(shape=tensor.shape, stride=torch.empty(tensor.shape, device="meta").stride())
    return DTensor.from_local(local, mesh, placements, **whole).requires_grad_(tensor.requires_grad)


def sharded_by(cuts, args, mesh):
    placements = [Shard(cuts[i]) if i in cuts else Replicate() for i in range(len(args))]
    return [
        map_tensors(lambda t, how=how: spread(t, mesh, how), [arg])[0]
        for arg, how in zip(args, placements, strict=True)
    ]


def assert_equal(sharded, whole, exact=False):
    for actual, expected in zip(as_tuple(sharded), as_tuple(whole), strict=True):
        assert actual.shape == expected.shape
        local = actual.to_local().detach().to("cpu", copy=True)
        if actual.placements == (Partial(),):
            dist.all_reduce(local)
        expected = own_part(expected.detach().cpu(), actual.device_mesh, actual.placements)
        if exact:
            assert_same_bits(local, expected)
        else:
            torch.testing.assert_close(local, expected, rtol=1e-5, atol=1e-5 * expected.abs().max().item())
