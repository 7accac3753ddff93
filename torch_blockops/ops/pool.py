from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torch_blockops import gpu
from torch_blockops.ops import checks
from torch_blockops.ops.parallelism import Arguments, Parallelism, Split
from torch_blockops.ops.registry import Backward, Call, Outputs, define
from torch_blockops.reference import pool as reference


class _Pool(Call):
    # The name and options of its statistic in `cute_kernels`.
    statistic: tuple[Any, ...]

    def __init__(self, op: str, x: Tensor) -> None:
        checks.floating(op, "x", x)
        if x.ndim < 3:
            raise checks.bad_shape(op, "x", x, "[N, C, *spatial], with at least three dimensions")
        self.x, self.device, self.dtype = x, x.device, x.dtype

    def allocate(self) -> Outputs:
        return self.x.new_empty(reference.pooled_shape(self.x.shape))

    def launch(self, outputs: Tensor) -> Any:
        return gpu.kernels.pool.launch(self.statistic, self.x, outputs)


class _AveragePool(_Pool):
    statistic = ("mean",)

    def reference(self) -> Outputs:
        return reference.average(self.x)

    def backward(self, outputs: Tensor) -> Backward:
        shape = self.x.shape
        return Backward(lambda needs_grad, grad_y: (reference.average_backward(grad_y, shape),), ())


class _MaxPool(_Pool):
    statistic = ("max",)

    def reference(self) -> Outputs:
        return reference.maximum(self.x)

    def backward(self, outputs: Tensor) -> Backward:
        return Backward(lambda needs_grad, x, y, grad_y: (reference.maximum_backward(grad_y, x, y),), (self.x, outputs))


class _LpPool(_Pool):
    def __init__(self, op: str, x: Tensor, p: int = 2) -> None:
        super().__init__(op, x)
        if p < 1:
            raise checks.bad_value(op, "p", p, "at least 1")
        self.p, self.statistic = p, ("norm", p)

    def reference(self) -> Outputs:
        return reference.lp(self.x, self.p)

    def backward(self, outputs: Tensor) -> Backward:
        p = self.p
        return Backward(lambda needs_grad, x, grad_y: (reference.lp_backward(grad_y, x, p),), (self.x,))


class _BatchAndChannels(Parallelism):
    def splits(self, call: Arguments) -> Iterator[Split]:
        return (Split({"x": dim}, (dim,)) for dim in (0, 1))


define("global_avg_pool(Tensor x) -> Tensor", _AveragePool, parallelism=_BatchAndChannels())
define("global_max_pool(Tensor x) -> Tensor", _MaxPool, parallelism=_BatchAndChannels())
define("global_lp_pool(Tensor x, int p=2) -> Tensor", _LpPool, parallelism=_BatchAndChannels())
