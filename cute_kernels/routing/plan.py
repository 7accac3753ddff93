from torch import Tensor

from cute_kernels.core.operands import Role, RowOperands, describe, with_dense_rows
from cute_kernels.routing.kernel import LANES, RoutingKernel
from cute_kernels.runtime import cache, device

_MOST_EXPERTS = 1024
_ROLES = Role.INPUT_ROWS, Role.WHOLE, Role.OUTPUT_ROWS, Role.OUTPUT_ROWS


def takes(experts: int, top_k: int, groups: int) -> bool:
    """A lane keeps one pick, and ranks one group."""
    return experts <= _MOST_EXPERTS and max(top_k, groups) <= LANES


def launch(
    logits: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    indices: Tensor,
    is_sigmoid: bool,
    renormalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
) -> device.Launch | None:
    if indices.numel() == 0:
        return None
    tensors = [with_dense_rows(logits), None if bias is None else bias.contiguous(), weights, indices]
    operands, arguments = RowOperands.plan(describe(tensors), _ROLES)
    architecture = device.architecture(logits.get_device())
    sizes = logits.shape[-1], indices.shape[-1], groups if top_groups < groups else 1
    kernel = RoutingKernel(architecture, operands, *sizes, is_sigmoid, renormalize)
    return device.run(cache.load(kernel), tensors, *arguments, top_groups, scale)
