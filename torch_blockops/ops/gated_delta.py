from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.parallelism import Arguments, Parallelism, Split
from torch_blockops.ops.registry import Call, define
from torch_blockops.reference import gated_delta as reference


def _check(op: str, name: str, tensor: Tensor, shape: tuple[int, ...], qkv: Tensor) -> None:
    checks.floating(op, name, tensor)
    if not checks.has_one_of(tensor, [shape]):
        raise checks.bad_shape(op, name, tensor, str(list(shape)))
    checks.same_device(op, name, tensor, "qkv", qkv)


class _DecodeGatedDelta(Call):
    def __init__(
        self,
        op: str,
        qkv: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        conv_state: Tensor,
        state: Tensor,
        conv_weight: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        norm_weight: Tensor,
        eps: float = 1e-6,
    ) -> None:
        checks.floating(op, "qkv", qkv)
        if qkv.ndim != 2:
            raise checks.bad_shape(op, "qkv", qkv, "[B, C]")
        batch, channels = qkv.shape
        checks.dtype(op, "state", state.dtype, (torch.promote_types(qkv.dtype, torch.float32),))
        if state.ndim != 4 or state.shape[0] != batch or 0 in state.shape[1:]:
            raise checks.bad_shape(op, "state", state, f"[{batch}, H, K, V], with H, K and V above 0")
        checks.same_device(op, "state", state, "qkv", qkv)
        _, heads, key_dim, value_dim = state.shape
        self.key_heads, rest = divmod(int(channels - heads * value_dim), int(2 * key_dim))
        if rest or self.key_heads < 1 or heads % self.key_heads:
            needed = f"[B, 2 * KH * {key_dim} + {heads * value_dim}], with KH a divisor of {heads}"
            raise checks.bad_shape(op, "qkv", qkv, needed)
        if conv_weight.ndim != 2 or conv_weight.shape[1] == 0:
            raise checks.bad_shape(op, "conv_weight", conv_weight, f"[{channels}, W], with W above 0")
        for name, tensor, shape in (
            ("z", z, (batch, heads * value_dim)),
            ("a", a, (batch, heads)),
            ("b", b, (batch, heads)),
            ("conv_weight", conv_weight, (channels, conv_weight.shape[1])),
            ("conv_state", conv_state, (batch, channels, conv_weight.shape[1])),
            ("a_log", a_log, (heads,)),
            ("dt_bias", dt_bias, (heads,)),
            ("norm_weight", norm_weight, (value_dim,)),
        ):
            _check(op, name, tensor, shape, qkv)
        checks.dtype(op, "conv_state", conv_state.dtype, (qkv.dtype,), ", that of qkv")
        checks.writable(op, "conv_state", conv_state)
        checks.writable(op, "state", state)
        checks.eps(op, eps)
        self.tensors = qkv, z, a, b, conv_state, state, conv_weight, a_log, dt_bias, norm_weight
        self.z, self.state, self.taps, self.eps = z, state, conv_weight.shape[1], eps
        self.device, self.dtype = qkv.device, qkv.dtype

    def allocate(self) -> Tensor:
        return self.z.new_empty(self.z.shape, dtype=self.dtype)

    def reference(self) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            return self.allocate().copy_(reference.step(*self.tensors, self.eps))

    def run_on_cuda(self) -> tuple[Any, Any]:
        if gpu.runs_kernels(self.device.index) and gpu.kernels.gated_delta.takes(self.state, self.key_heads, self.taps):
            return super().run_on_cuda()
        return self.reference(), None

    def launch(self, outputs: Tensor) -> Any:
        return gpu.kernels.gated_delta.launch(self.tensors, outputs, self.key_heads, self.eps)


class _Sequences(Parallelism):
    def splits(self, call: Arguments) -> Iterator[Split]:
        yield Split(call.along(0, "qkv", "z", "a", "b", "conv_state", "state"), (0,))


define(
    "decode_gated_delta(Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor(a!) conv_state, Tensor(b!) state, "
    "Tensor conv_weight, Tensor a_log, Tensor dt_bias, Tensor norm_weight, float eps=1e-06) -> Tensor",
    _DecodeGatedDelta,
    parallelism=_Sequences(),
)
