from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Module = TypeVar("Module", bound="QuantizedModule")


class QuantizedModule(torch.nn.Module):
    """Its weights are held in buffers, which do not learn and keep their dtypes."""

    # A buffer that a user or a subclass adds is an ordinary one.
    _weight_buffers: tuple[str, ...]

    def __getstate__(self) -> dict[str, Any]:
        """Plain `pickle` cannot load an FP8 tensor, so those travel as bytes."""
        fp8 = {name: each for name, each in self.named_buffers(recurse=False) if each.dtype is torch.float8_e4m3fn}
        buffers = self._buffers | {name: each.view(torch.uint8) for name, each in fp8.items()}
        return super().__getstate__() | {"_buffers": buffers, "_fp8_as_bytes": list(fp8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in state.pop("_fp8_as_bytes", ()):
            state["_buffers"][name] = state["_buffers"][name].view(torch.float8_e4m3fn)
        super().__setstate__(state)

    def _apply(self: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
        def keeping_dtypes(tensor: Tensor) -> Tensor:
            if not any(tensor is self._buffers.get(name) for name in self._weight_buffers):
                return fn(tensor)
            # Most casts leave integers alone. Of one that does not, such as `type`, only the move is taken.
            bits = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int32)
            result = fn(bits)
            return result.view(tensor.dtype) if result.dtype is bits.dtype else tensor.to(result.device)

        return super()._apply(keeping_dtypes, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        errors = args[-1]
        if f"{prefix}weight" in state_dict and "weight_packed" in self._weight_buffers:
            # Under `strict=False` the layer would silently keep what it had.
            errors.append(f"{prefix}weight was given, but this layer takes weight_packed: load, then quantize")
            return
        for name, buffer in self.named_buffers(recurse=False):
            key = prefix + name
            if name not in self._weight_buffers or key not in state_dict or state_dict[key].dtype is buffer.dtype:
                continue
            if buffer.itemsize == 1:
                errors.append(f"{key} is {state_dict[key].dtype}, but must be {buffer.dtype}: load, then quantize")
                return
            # `assign=True` would keep a narrower scale as it came.
            state_dict[key] = state_dict[key].to(buffer.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args)
