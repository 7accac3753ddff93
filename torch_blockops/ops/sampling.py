import math
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.parallelism import Rows
from torch_blockops.ops.registry import Call, Derivative, define
from torch_blockops.reference import sampling as reference


class _SampleTokens(Call):
    def __init__(
        self,
        op: str,
        logits: Tensor,
        noise: Tensor | None = None,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
    ) -> None:
        checks.floating(op, "logits", logits)
        if logits.ndim == 0 or not 0 < logits.shape[-1] < 2**30:
            raise checks.bad_shape(op, "logits", logits, "[..., V], with V from 1 to 2^30 - 1")
        if noise is not None:
            checks.dtype(op, "noise", noise.dtype, (torch.float32,))
            checks.same_shape_and_device(op, "noise", noise, "logits", logits)
        if not 0 < temperature < math.inf:
            raise checks.bad_value(op, "temperature", temperature, "finite and above 0; omit noise for a greedy choice")
        if top_k < 0:
            raise checks.bad_value(op, "top_k", top_k, "at least 0")
        for name, share in (("top_p", top_p), ("min_p", min_p)):
            if not 0 <= share <= 1:
                raise checks.bad_value(op, name, share, "from 0 to 1")
        self.logits, self.noise, self.filters = logits, noise, reference.Filters(temperature, top_k, top_p, min_p)
        self.device, self.dtype = logits.device, logits.dtype

    def allocate(self) -> Tensor:
        return self.logits.new_empty(self.logits.shape[:-1], dtype=torch.int64)

    def reference(self) -> Tensor:
        return reference.sample(self.logits, self.noise, self.filters)

    def launch(self, outputs: Tensor) -> Any:
        return gpu.kernels.sampling.launch(self.logits, self.noise, outputs, *self.filters)


define(
    "sample_tokens(Tensor logits, Tensor? noise=None, *, float temperature=1.0, int top_k=0, float top_p=1.0, "
    "float min_p=0.0) -> Tensor",
    _SampleTokens,
    derivative=Derivative.ZERO,
    parallelism=Rows("logits", "noise"),
)
