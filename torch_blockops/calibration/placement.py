"""Calibrates a model that stays on the CPU on a GPU, to which it is copied a block at a time."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.calibration.batches import Batch
from torch_blockops.calibration.stages import Holding, find_blocks


def working_device(model: Module, batches: list[Batch]) -> torch.device | None:
    """The device of the batches, if that is not the CPU and the whole model is there."""
    if any(each.device.type != "cpu" for each in model.parameters()):
        return None
    return next((each.device for each in batches[0].tensors() if each.device.type != "cpu"), None)


@contextmanager
def blocks_on_demand(model: Module, layers: Collection[Module], device: torch.device) -> Iterator[Holding]:
    """Put all but the blocks on `device`, and yield what puts a block there."""
    in_blocks = {module for block in find_blocks(model, layers) for module in block.modules()}
    with _copied_to(device, [module for module in model.modules() if module not in in_blocks]):
        yield lambda block: _copied_to(device, block.modules())


@contextmanager
def _copied_to(device: torch.device, modules: Iterable[Module]) -> Iterator[None]:
    """The modules get their own tensors back, so nothing is copied to the host."""
    copies: dict[Tensor, Tensor] = {}
    with ExitStack() as stack:
        for table in (each for module in modules for each in _compat.members(module)[:2]):
            stack.callback(table.update, dict(table))
            for name, tensor in table.items():
                if tensor is not None:
                    if tensor not in copies:
                        copy, is_parameter = tensor.detach().to(device), isinstance(tensor, torch.nn.Parameter)
                        copies[tensor] = torch.nn.Parameter(copy, requires_grad=False) if is_parameter else copy
                    table[name] = copies[tensor]
        yield
