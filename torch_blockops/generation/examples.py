"""Runs the parts of a step on fake tensors. That gives their shapes, and proves that a CUDA graph can hold them.

A fake tensor has no values. So code that waits for one, or branches on one, raises.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.tracing.graph import Untraceable, leaves, mapped
from torch_blockops.tracing.tracer import is_plain

_ATEN = torch.ops.aten


class _Watch(_compat.TorchDispatchMode):
    """Refuses what runs on fake tensors, but not within a capture or not alike in each replay."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.is_strict = device, True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() == "aten::_grouped_mm":
            return self._grouped_product(*args[:2])
        result = func(*args, **(kwargs or {}))
        if self.is_strict and (fault := self._fault(func, args, result)):
            raise RuntimeError(f"{func.name()} {fault}")
        return result

    def _grouped_product(self, x: Tensor, weights: Tensor) -> Tensor:
        is_native = self.device.type != "cuda" or (
            x.dtype is torch.bfloat16 and torch.cuda.get_device_capability(self.device)[0] in (9, 10)
        )
        if not is_native or (x.ndim, weights.ndim) != (2, 3):
            raise RuntimeError("grouped_mm reads its offsets on the host with this GPU or dtype")
        return x.new_empty(len(x), weights.shape[2])

    def _fault(self, func: Any, args: Sequence[Any], result: Any) -> str | None:
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name():
            return "draws random numbers"
        if func.name().startswith("aten::index_put"):
            is_masked = any(each is not None and each.dtype is torch.bool for each in args[1])
            if is_masked and (len(args[1]) > 1 or args[2].numel() > 1):
                return "counts a mask on the host"
        if self.device.type == "cpu":
            return None
        away = [each for each in leaves((args, result)) if isinstance(each, Tensor) and each.device != self.device]
        # A number in Python becomes a tensor of no dimensions on the host, which a kernel takes by value.
        is_copy = func in (_ATEN._to_copy.default, _ATEN.copy_.default)
        if any(each.ndim or is_copy for each in away) or (func is _ATEN.lift_fresh.default and not away):
            return "copies from or to the host"
        return None


@contextlib.contextmanager
def state_unchanged(module: Module, cache_layer: Any = None) -> Iterator[None]:
    """A replay would not repeat an assignment to an attribute of either."""

    def snapshot() -> list[Any]:
        held = [(dict(vars(each)), *map(dict, _compat.members(each))) for each in module.modules()]
        return [each if is_plain(each) else id(each) for each in leaves((held, cache_layer and vars(cache_layer)))]

    before = snapshot()
    yield
    if snapshot() != before:
        raise Untraceable(f"a {type(module).__name__} changes its state in Python")


class Examples:
    def __init__(self, device: torch.device) -> None:
        # Another library's kernel must not be launched on the null address of a fake tensor.
        with _compat.functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self._mode = _compat.FakeTensorMode()
        self.device, self._watch = device, _Watch(device)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with self._mode:
            return torch.empty(shape, dtype=dtype, device=self.device)

    def like(self, value: Any) -> Any:
        return self.tensor(value.shape, value.dtype) if isinstance(value, Tensor) else value

    def module(self, module: Module) -> Module:
        """A copy with fake tensors, so that nothing that it does reaches the model."""
        copy = _compat.bare_copy(module)
        copy.training = module.training
        state = vars(copy)
        state.update(
            {name: mapped(each, self.like) for name, each in state.items() if name not in _compat.MEMBER_TABLES}
        )
        for own, given in zip(_compat.members(copy), _compat.members(module), strict=True):
            own.update(
                {
                    name: self.module(each) if isinstance(each, Module) else self.like(each)
                    for name, each in given.items()
                }
            )
        return copy

    def run(self, what: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            with self._mode, self._watch:
                return function(*args, **kwargs)
        # The code is anyone's, and may raise anything.
        except Exception as error:
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise Untraceable(f"{what} cannot be shown to run without the host ({reason})") from None

    @contextlib.contextmanager
    def before_the_steps(self) -> Iterator[None]:
        """For what only the prefill runs."""
        self._watch.is_strict = False
        try:
            yield
        finally:
            self._watch.is_strict = True
