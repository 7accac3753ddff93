from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

Layer = TypeVar("Layer", bound="QuantizedLinear")


class QuantizedLinear(torch.nn.Module):
    """A linear layer whose weight is held in buffers, which do not learn and keep their dtypes."""

    bias: torch.nn.Parameter | None
    # A buffer that a user or a subclass adds is an ordinary one.
    _weight_buffers: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        zeros = torch.nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        self.register_parameter("bias", zeros)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> "QuantizedLinear":
        raise NotImplementedError

    @classmethod
    def _like(cls: type[Layer], linear: torch.nn.Linear) -> Layer:
        """A layer with `linear`'s sizes, mode and a copy of its bias, whose buffers are still to be assigned."""
        layer = cls(linear.in_features, linear.out_features, False, "meta", None)
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return layer.train(linear.training)

    def _decoded_weight(self, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def __getstate__(self) -> dict[str, Any]:
        """Plain `pickle` cannot load an FP8 tensor, so those travel as bytes."""
        fp8 = {name: each for name, each in self.named_buffers(recurse=False) if each.dtype is torch.float8_e4m3fn}
        buffers = self._buffers | {name: each.view(torch.uint8) for name, each in fp8.items()}
        return super().__getstate__() | {"_buffers": buffers, "_fp8_as_bytes": list(fp8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in state.pop("_fp8_as_bytes", ()):
            state["_buffers"][name] = state["_buffers"][name].view(torch.float8_e4m3fn)
        super().__setstate__(state)

    def _apply(self: Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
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
