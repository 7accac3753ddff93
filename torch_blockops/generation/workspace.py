"""What a model keeps from one call to the next: the tensors that a step uses, and the graph that holds their addresses.

It is kept beside the model, so copies and pickles do not see it, and it refers to no module, so it dies with the model.
A call takes it for itself. A second thread finds none, and makes its own.
"""

import weakref
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from torch_blockops.generation.cuda import StepGraph

# More than this share of the GPU's memory would be missed by whatever the program does next, such as training.
_LARGEST_KEPT_SHARE = 1 / 32


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graph = StepGraph(device) if device.type == "cuda" else None
        self._tensors: dict[Hashable, Tensor] = {}
        self._in_use: set[Hashable] = set()

    def tensor(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The tensor that last had this name if it fits, or else a new one. Its values are undefined."""
        self._in_use.add(name)
        if name in self._tensors and (self._tensors[name].shape, self._tensors[name].dtype) != (tuple(shape), dtype):
            del self._tensors[name]
        if name not in self._tensors:
            # An inference tensor could not be written by a later call outside that mode.
            with torch.inference_mode(False):
                self._tensors[name] = torch.empty(shape, dtype=dtype, device=self.device)
        return self._tensors[name]

    def layout(self) -> Hashable:
        """Where each tensor of this call is. A graph is good only for the layout at its capture."""
        used = ((name, self._tensors[name]) for name in self._in_use)
        return frozenset((name, each.data_ptr(), each.shape, each.dtype) for name, each in used)

    def trim(self) -> None:
        self._tensors = {name: self._tensors[name] for name in self._in_use}
        self._in_use = set()
        if sum(each.nbytes for each in self._tensors.values()) > _most_kept_bytes(self.device):
            self._tensors = {}


def _most_kept_bytes(device: torch.device) -> float:
    return (
        torch.cuda.get_device_properties(device).total_memory * _LARGEST_KEPT_SHARE if device.type == "cuda" else 2**28
    )


_IDLE: weakref.WeakKeyDictionary[torch.nn.Module, Workspace] = weakref.WeakKeyDictionary()


def take(model: torch.nn.Module, device: torch.device) -> Workspace:
    idle = _IDLE.pop(model, None)
    return idle if idle is not None and idle.device == device else Workspace(device)


def put_back(model: torch.nn.Module, workspace: Workspace) -> None:
    """A call that raised does not do this, so nothing half made is ever used again."""
    workspace.trim()
    _IDLE[model] = workspace


def release(model: torch.nn.Module) -> None:
    _IDLE.pop(model, None)
