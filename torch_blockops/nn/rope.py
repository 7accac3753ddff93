import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.functional.rope import apply_rope
from torch_blockops.nn.rope_scaling import Llama3Scaling, YarnScaling
from torch_blockops.ops import checks
from torch_blockops.reference import rope as reference


class RotaryEmbedding(torch.nn.Module):
    """Rotates queries and keys by their positions. It has no parameters, no buffers and no greatest length.

    Args:
        rotary_dim: R, the leading values of a head that turn. In most models it is the head size.
        base: pair i turns by `position * base^(-2i/R)`, before any scaling.
        interleaved: pair i is `(2i, 2i+1)` if true, else `(i, i + R/2)` as in Hugging Face models.
        scaling: how the frequencies are stretched for a longer context.
    """

    def __init__(
        self,
        rotary_dim: int,
        base: float = 10000.0,
        *,
        interleaved: bool,
        scaling: Llama3Scaling | YarnScaling | None = None,
    ) -> None:
        super().__init__()
        name = "nn.RotaryEmbedding"
        if not isinstance(rotary_dim, int) or rotary_dim <= 0 or rotary_dim % 2:
            raise checks.bad_value(name, "rotary_dim", rotary_dim, "an even integer above 0")
        if not 1 < base < math.inf:
            raise checks.bad_value(name, "base", base, "finite and above 1")
        if not isinstance(scaling, Llama3Scaling | YarnScaling | None):
            raise TypeError(f"blockops.{name}: scaling is {scaling!r}, but must be a Llama3Scaling or a YarnScaling")
        self.rotary_dim, self.base, self.interleaved, self.scaling = rotary_dim, float(base), interleaved, scaling
        self._magnitude = 1.0 if scaling is None else scaling._magnitude()
        # Not a buffer, which a cast would round, and `to_empty` or a checkpoint loader would leave unwritten.
        self._frequencies: dict[torch.device, Tensor] = {}
        self._frequencies_on(torch.get_default_device())

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rotated `q` and `k`. The shapes are those of `apply_rope`."""
        inv_freq = None if self.scaling is None else self._frequencies_for(q)
        return apply_rope(
            q,
            k,
            positions,
            self.base,
            inv_freq,
            interleaved=self.interleaved,
            rotary_dim=self.rotary_dim,
            scale=self._magnitude,
        )

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return fp32 tables of shape `[*positions.shape, R/2]`, for `apply_rope_table` and `qk_norm_rope`."""
        cos, sin = reference.cos_sin(positions, self._frequencies_for(positions), self._magnitude)
        return cos.float(), sin.float()

    def extra_repr(self) -> str:
        return f"{self.rotary_dim}, base={self.base}, interleaved={self.interleaved}, scaling={self.scaling}"

    def _frequencies_for(self, tensor: Tensor) -> Tensor:
        inv_freq = self._frequencies_on(tensor.device)
        if not hasattr(tensor, "device_mesh"):
            return inv_freq
        from torch.distributed.tensor import DTensor  # Slow to import, unless one exists.

        return DTensor.from_local(inv_freq, tensor.device_mesh)

    def _frequencies_on(self, device: torch.device) -> Tensor:
        if device in self._frequencies:
            return self._frequencies[device]
        if torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return self._make_frequencies(device)  # This tensor belongs to the graph, so it cannot be kept.
        with torch.inference_mode(False):  # Autograd cannot save an inference tensor.
            inv_freq = self._make_frequencies(torch.device("cpu")).to(device)
        # A fake tensor, or a wrapper of `torch.func`, is of no use once its mode ends.
        if type(inv_freq) is Tensor and not _compat.in_transform():
            self._frequencies[inv_freq.device] = inv_freq
        return inv_freq

    def _make_frequencies(self, device: torch.device) -> Tensor:
        inv_freq = reference.frequencies(self.base, self.rotary_dim // 2, device)
        return inv_freq if self.scaling is None else self.scaling._stretch(inv_freq, self.base)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Make the frequencies where the module moves to, so that a compiled graph need not."""
        self._frequencies_on(fn(torch.empty(0, device="cpu")).device)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_frequencies": {}}
