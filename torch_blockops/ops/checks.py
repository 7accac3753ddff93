"""Argument checks. Each message names the op, the argument, what came and what is needed."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def bad_value(op: str, name: str, came: object, needed: str) -> ValueError:
    return ValueError(f"blockops.{op}: {name} is {came}, but must be {needed}")


def bad_shape(op: str, name: str, tensor: Tensor, needed: str) -> ValueError:
    return bad_value(op, f"the shape of {name}", list(tensor.shape), needed)


def dtype(op: str, name: str, came: torch.dtype, allowed: Collection[torch.dtype], because: str = "") -> None:
    if came not in allowed:
        needed = " or ".join(map(str, dict.fromkeys(allowed)))
        raise TypeError(f"blockops.{op}: {name} has dtype {came}, but must have {needed}{because}")


def dtype_argument(op: str, came: torch.dtype | None, allowed: Sequence[torch.dtype]) -> torch.dtype:
    """Return the dtype asked for, which by default is the first allowed."""
    if came is not None and came not in allowed:
        raise TypeError(f"blockops.{op}: dtype is {came}, but must be {' or '.join(map(str, allowed))}")
    return came or allowed[0]


def floating(op: str, name: str, tensor: Tensor) -> None:
    dtype(op, name, tensor.dtype, FLOAT_DTYPES)


def has_rows(op: str, name: str, tensor: Tensor) -> None:
    if tensor.ndim == 0:
        raise bad_shape(op, name, tensor, "[..., K], with at least one dimension")


def has_matrices(op: str, name: str, tensor: Tensor) -> None:
    if tensor.ndim < 2:
        raise bad_shape(op, name, tensor, "[..., rows, K], with at least two dimensions")


def whole_blocks(op: str, name: str, tensor: Tensor, block: int) -> None:
    if tensor.ndim == 0 or tensor.shape[-1] % block:
        raise bad_shape(op, name, tensor, f"[..., K] with K a multiple of {block}")


def has_one_of(tensor: Tensor, shapes: Sequence[tuple[int, ...]]) -> bool:
    # Ranks first: comparing sizes that need not match would add guards under torch.compile.
    return any(tensor.ndim == len(shape) and tensor.shape == shape for shape in shapes)


def listed(shapes: Sequence[tuple[int, ...]]) -> str:
    return " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))


def option(op: str, name: str, came: str, allowed: Sequence[str]) -> None:
    if came not in allowed:
        raise bad_value(op, name, repr(came), " or ".join(map(repr, allowed)))


def same_device(op: str, name: str, tensor: Tensor, lead_name: str, lead: Tensor) -> None:
    if tensor.device != lead.device:
        raise bad_value(op, f"the device of {name}", tensor.device, f"{lead.device}, that of {lead_name}")


def same_shape_and_device(op: str, name: str, tensor: Tensor, lead_name: str, lead: Tensor) -> None:
    if tensor.shape != lead.shape:
        raise bad_shape(op, name, tensor, f"{list(lead.shape)}, that of {lead_name}")
    same_device(op, name, tensor, lead_name, lead)


def alike(op: str, name: str, tensor: Tensor, lead_name: str, lead: Tensor) -> None:
    dtype(op, name, tensor.dtype, (lead.dtype,))
    same_shape_and_device(op, name, tensor, lead_name, lead)


def weight(op: str, name: str, tensor: Tensor, lead_name: str, lead: Tensor) -> None:
    floating(op, name, tensor)
    if tensor.shape != (lead.shape[-1],):
        raise bad_shape(op, name, tensor, f"[{lead.shape[-1]}], the last dimension of {lead_name}")
    same_device(op, name, tensor, lead_name, lead)


def eps(op: str, came: float) -> None:
    if not 0 <= came < math.inf:
        raise bad_value(op, "eps", came, "finite and at least 0")


def writable(op: str, name: str, tensor: Tensor) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise bad_value(op, name, "an inference tensor", "an ordinary one to be changed outside inference mode")
    strides = tensor.stride()
    if 0 in strides and tensor.numel() and any(s == 0 and n > 1 for n, s in zip(tensor.shape, strides, strict=True)):
        raise bad_value(op, name, f"an expanded view with strides {strides}", "a tensor whose elements do not overlap")


def module(op: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"blockops.{op}: model is a {type(model).__name__}, but must be a torch.nn.Module")
