"""Proves that two recordings of ATen ops compute the same, however each orders its sums and lays out its tensors.

Both are evaluated exactly, on random integers modulo a prime, with an unrelated hash for each of `exp` and the like.
Different formulas then agree at a value about once in 2^31 times (the Schwartz-Zippel lemma). Unlike a trial on floats,
this cannot overlook a small constant or a clamp that seldom acts: an op that is not known here is refused.
"""

import operator
import zlib
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.tracing.graph import Untraceable, leaves, mapped

# Not 2^31 - 1, modulo which a factor of 2^31 is 1.
_PRIME = 2**31 - 69
_VIEWS = (
    *("view", "_unsafe_view", "transpose", "permute", "squeeze", "unsqueeze", "expand", "select", "slice"),
    *("split", "split_with_sizes", "alias", "detach"),
)
_HASHED = "exp", "rsqrt", "sigmoid", "softplus"


class _Slot(NamedTuple):
    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Recording(NamedTuple):
    """It is hashable, and refers to no tensor."""

    inputs: tuple[_Slot, ...]
    # Each is an op, its arguments, its keywords and its results.
    steps: tuple[tuple[Any, Any, Any, tuple[_Slot, ...]], ...]
    outputs: tuple[_Slot, ...]


class _Recorder(_compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self._slots: dict[Tensor, _Slot] = {}

    def new(self, tensor: Tensor) -> _Slot:
        return self._slots.setdefault(tensor, _Slot(len(self._slots), (*tensor.shape,), tensor.stride(), tensor.dtype))

    def known(self, nest: Any) -> Any:
        if isinstance(nest, tuple | list):
            return tuple(map(self.known, nest))
        if isinstance(nest, Tensor) and nest not in self._slots:
            raise Untraceable("it reads another tensor")
        return self._slots[nest] if isinstance(nest, Tensor) else nest

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.ops.prim.device.default:
            given = self.known(args), self.known(list((kwargs or {}).items()))
            self.steps.append((func, *given, tuple(map(self.new, leaves(result)))))
        return result


def recorded(function: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    """The function may read only `inputs`, which are dense and do not overlap."""
    recorder = _Recorder()
    slots = tuple(map(recorder.new, inputs))
    with recorder:
        outputs = function()
    return Recording(slots, tuple(recorder.steps), recorder.known(outputs))


def are_identical(first: Recording, second: Recording) -> bool:
    """In their outputs and in what they leave in their inputs, but for rounding."""
    with _compat.disable_dispatch_modes(), torch.device("cpu"):
        try:
            results = _evaluated(first), _evaluated(second)
        except Untraceable:
            return False
        return len(results[0]) == len(results[1]) and all(map(torch.equal, *results))


def _evaluated(recording: Recording) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    values = {slot: torch.randint(_PRIME, slot.shape, generator=generator) for slot in recording.inputs}
    # Any other dtype might round more coarsely than the inputs did, or to whole numbers.
    dtypes = {recording.inputs[0].dtype, torch.float32, torch.float64}
    for op, args, keywords, slots in recording.steps:
        name = op.overloadpacket.__name__
        given, options = mapped((args, dict(keywords)), lambda each: values[each] if type(each) is _Slot else each)
        read = [each.dtype for each in leaves(args) if type(each) is _Slot]
        if any(slot.dtype not in dtypes and set(read) != {slot.dtype} for slot in slots):
            raise Untraceable(f"it casts to {slots[0].dtype}")
        if name in _VIEWS and slots[0].dtype is read[0]:
            values.update(zip(slots, leaves(op(*given, **options)), strict=True))
            continue
        result = _result(name.removesuffix("_"), given, options) % _PRIME
        if not name.endswith("_"):
            values[slots[0]] = torch.empty_strided(slots[0].shape, slots[0].strides, dtype=torch.int64)
        values[slots[0]].copy_(result)
    return [values[slot] for slot in (*recording.inputs, *recording.outputs)]


def _result(name: str, args: Sequence[Any], options: dict[str, Any]) -> Tensor:
    x, *others = args
    if name in ("clone", "_to_copy", "copy", "zeros_like"):
        return others[0] if name == "copy" else x * (name != "zeros_like")
    if options:
        raise Untraceable(f"it gives {name} the keywords {list(options)}")
    if name in ("add", "sub", "mul") and len(others) == 1:
        return getattr(operator, name)(x, others[0] if isinstance(others[0], Tensor) else _element(others[0]))
    if name == "div" and type(others[0]) in (int, float) and others[0]:
        return x * _element(1 / Fraction(others[0]))
    if name == "pow" and not isinstance(others[0], Tensor) and others[0] == 2:
        return x * x
    if name in ("sum", "mean") and others:
        total = x.sum(*others) % _PRIME
        return total if name == "sum" else total * _element(Fraction(total.numel(), x.numel()))
    if name == "convolution":
        return _depthwise(*args)
    if name == "silu":
        return x * _hashed("sigmoid", x)
    if name in _HASHED:
        return _hashed((name, *others) if others else name, x)
    if name in ("cat", "neg"):
        return getattr(torch, name)(*args)
    raise Untraceable(f"it calls {name}")


def _element(number: float | Fraction) -> int:
    if number - number != 0:
        raise Untraceable(f"it computes with {number}")
    numerator, denominator = Fraction(number).as_integer_ratio()
    return numerator * pow(denominator, -1, _PRIME) % _PRIME


def _hashed(function: Hashable, x: Tensor) -> Tensor:
    """Exclusive or has no short formula in this field."""
    for turn in range(3):
        x = (x ^ (x >> 13) ^ (zlib.crc32(f"{function}{turn}".encode()) >> 1)) * 48271 % _PRIME
    return x


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """The settings are the stride, the padding, the dilation, whether it is transposed, its padding, and the groups."""
    if bias is not None or settings != ((1,), (0,), (1,), False, (0,), x.shape[1]) or len(weight) != x.shape[1]:
        raise Untraceable("it has a convolution of another kind")
    return (x.unfold(2, weight.shape[2], 1) * weight % _PRIME).sum(-1)
