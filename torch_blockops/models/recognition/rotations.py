"""A function that applies RoPE to the heads of q and k, or to those of one tensor."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_blockops.functional.rope import apply_rope_table
from torch_blockops.models import table_halves
from torch_blockops.models.recognition.confirming import require_same, trial
from torch_blockops.tracing import code
from torch_blockops.tracing.algebra import Terms, has_plain_steps, require_one_dtype
from torch_blockops.tracing.graph import Untraceable
from torch_blockops.tracing.symbols import Symbol
from torch_blockops.tracing.tracer import Facts, Tracer, is_plain, paths

# A call's arguments, each with its place or its name. `...` stands for a tensor. Pickled models hold these.
Call = tuple[tuple[int | str, Any], ...]


def call_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    given: list[tuple[Any, Any]] = [*enumerate(args), *kwargs.items()]
    call = tuple((key, ... if type(each) is Symbol else each) for key, each in given)
    return call if all(is_plain(each) and not isinstance(each, list | dict | set) for _, each in call) else None


def real_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """`call_of`, for tensors in place of symbols."""
    given: list[Any] = [*enumerate(args), *kwargs.items()]
    return tuple([(key, ... if isinstance(each, Tensor) else each) for key, each in given])


def filled(call: Call, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    remaining = iter(tensors)
    given = {key: next(remaining) if each is ... else each for key, each in call}
    return [each for key, each in given.items() if type(key) is int], {k: v for k, v in given.items() if type(k) is str}


@dataclass(frozen=True)
class Rotation:
    """The function's first `count` tensors are heads, and the next are its tables."""

    count: int
    heads_dim: int
    interleaved: bool
    # How the tables hold a pair's angle: "twice", "once", once in their "first half", or as one "complex" table.
    table: str
    # Whether the heads may be wider than the tables, and the rest of each is passed on.
    is_partial: bool
    # Whether tables in a wider dtype widen the result.
    promotes: bool = False

    def halves(self, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        """Cos and sin, with one value for each pair."""
        if self.table == "complex":
            return torch.view_as_real(tables[0]).unbind(-1)
        if self.table == "once":
            return tables[:2]
        half = tables[0].shape[-1] // 2
        part = slice(None, None, 2) if self.interleaved and self.table == "twice" else slice(half)
        return tables[0][..., part], tables[1][..., part]

    def fits(self, tensors: Sequence[Any]) -> bool:
        """Our op broadcasts less than the stock code does."""
        q, k, cos = tensors[0], tensors[self.count - 1], tensors[self.count]
        is_complex = self.table == "complex"
        sin = cos if is_complex else tensors[self.count + 1]
        of_q, of_k, of_cos, dtype = q.shape, k.shape, cos.shape, cos.dtype
        if len(of_q) != 4 or len(of_k) != 4 or len(of_cos) != 3 or of_cos != sin.shape or dtype is not sin.dtype:
            return False
        width = of_cos[2] * (2 if is_complex or self.table == "once" else 1)
        tokens = 3 - self.heads_dim
        return (
            (0 < width <= of_q[3] if self.is_partial else width == of_q[3])
            and width % 2 == 0
            and (of_q[0], of_q[tokens], of_q[3], q.dtype) == (of_k[0], of_k[tokens], of_k[3], k.dtype)
            and of_cos[1] == of_q[tokens]
            and (of_cos[0] == 1 or of_cos[0] == of_q[0])
            and dtype.is_complex == is_complex
            # Under autocast, attention would round the wider result anyway.
            and (dtype is q.dtype or not self.promotes or torch.is_autocast_enabled(q.device.type))
        )

    def reads_all_of(self, tensors: Sequence[Tensor]) -> bool:
        """Whether tables that should hold each angle twice do."""
        if self.table != "twice":
            return True
        cos, sin = tensors[self.count], tensors[self.count + 1]
        # Equal halves may still need different gradients.
        if cos.requires_grad or sin.requires_grad:
            return False
        if torch.compiler.is_compiling():
            return True
        if torch.jit.is_tracing():
            # It checks its graph against one that it makes from copies, which are compared.
            table_halves.doubt((cos, sin))
        return table_halves.is_doubled(cos, self.interleaved) and table_halves.is_doubled(sin, self.interleaved)

    def apply(self, *tensors: Tensor, op: Callable[..., Any] = apply_rope_table) -> Any:
        q, k = tensors[0], tensors[self.count - 1]
        if self.heads_dim == 2:
            q, k = q.transpose(1, 2), k.transpose(1, 2)
        cos, sin = self.halves(tensors[self.count :])
        q, k = op(q, k if self.count == 2 else q[:, :0], cos, sin, interleaved=self.interleaved)
        if self.heads_dim == 2:
            q, k = q.transpose(1, 2), k.transpose(1, 2)
        return (q, k) if self.count == 2 else q


def _joined(first: Any, second: Any, interleaved: bool) -> Any:
    return torch.stack((first, second), -1).flatten(-2) if interleaved else torch.cat((first, second), -1)


def _by_whole(rotation: Rotation, x: Any, cos: Any, sin: Any) -> Any:
    if rotation.table == "first half":
        cos, sin = (each[..., : each.shape[-1] // 2] for each in (cos, sin))
    if rotation.table != "twice":
        cos, sin = (
            each.repeat_interleave(2, -1) if rotation.interleaved else torch.cat((each, each), -1)
            for each in (cos, sin)
        )
    turned = x[..., : cos.shape[-1]] if rotation.is_partial else x
    u, v = table_halves.members(turned, rotation.interleaved)
    turned = turned * cos + _joined(-v, u, rotation.interleaved) * sin
    return torch.cat((turned, x[..., cos.shape[-1] :]), -1) if rotation.is_partial else turned


def _by_member(rotation: Rotation, x: Any, cos: Any, sin: Any) -> Any:
    u, v = table_halves.members(x, rotation.interleaved)
    return _joined(u * cos - v * sin, u * sin + v * cos, rotation.interleaved)


def _by_complex(rotation: Rotation, x: Any, turns: Any) -> Any:
    return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * turns).flatten(3)


def _candidates(count: int) -> list[tuple[Rotation, Callable[..., Any]]]:
    found: list[tuple[Rotation, Callable[..., Any]]] = []
    for heads_dim, interleaved in itertools.product((1, 2), (False, True)):
        for table, is_partial in itertools.product(("twice", "first half", "once"), (False, True)):
            found.append((Rotation(count, heads_dim, interleaved, table, is_partial), _by_whole))
        found.append((Rotation(count, heads_dim, interleaved, "once", False), _by_member))
        found += [(Rotation(count, heads_dim, True, "complex", False), _by_complex)] * interleaved
    return found


def _formula(rotation: Rotation, form: Any, by_index: bool, x: Any, *tables: Any) -> Any:
    index = (slice(None),) * rotation.heads_dim + (None,) + (slice(None),) * (3 - rotation.heads_dim)
    return form(rotation, x, *(each[index] if by_index else each.unsqueeze(rotation.heads_dim) for each in tables))


def _match(tracer: Tracer) -> Rotation:
    results = tracer.result if type(tracer.result) is tuple and len(tracer.result) == 2 else (tracer.result,)
    inputs, terms = [node for node in tracer.nodes if node.kind == "input"], Terms()
    if any(node.name in ("cat", "stack", "view_as_real") for node in tracer.nodes):
        for (rotation, form), by_index in itertools.product(_candidates(len(results)), (False, True)):
            needed = 1 if form is _by_complex else 2
            tables = inputs[len(results) :][:needed]
            formula = functools.partial(_formula, rotation, form, by_index)
            pairs = zip(results, inputs, strict=False)
            if len(tables) == needed and all(terms.equal(result, formula, x, *tables) for result, x in pairs):
                if not has_plain_steps(tracer.nodes, tracer.result):
                    break
                return rotation
    raise Untraceable("it is no rotation that we know")


def _confirm(rotation: Rotation, function: Any, call: Call) -> Rotation:
    with trial() as random:
        width, dims = 24 if rotation.is_partial else 16, [1, rotation.heads_dim]
        heads = [random(2, count, 5, width).transpose(*dims) for count in (4, 2)[: rotation.count]]
        tables = [random(2, 5, 16 if rotation.table == "first half" else 8) for _ in range(2)]
        if rotation.table == "twice":
            tables = [_joined(each, each, rotation.interleaved) for each in tables]
        elif rotation.table == "complex":
            tables = [torch.complex(*tables)]

        def stock(*tensors: Tensor) -> Any:
            args, kwargs = filled(call, [*tensors, *[torch.zeros(2, 5, dtype=torch.int64)] * len(call)])
            return function(*args, **kwargs)

        def dtypes(*tables: Tensor) -> set[torch.dtype]:
            result = stock(*(each.bfloat16() for each in heads), *tables)
            return {each.dtype for each in (result if rotation.count == 2 else [result])}

        require_same(rotation.apply(*heads, *tables), stock(*heads, *tables))
        if dtypes(*(each if each.is_complex() else each.bfloat16() for each in tables)) != {torch.bfloat16}:
            raise Untraceable("it changes the dtype of the heads")
        return replace(rotation, promotes=dtypes(*tables) != {torch.bfloat16})


_KNOWN: dict[tuple[Any, Call], tuple[Rotation | None, Callable[[Any], bool]]] = {}


def rotation_of(function: Any, call: Call | None, facts: Facts) -> Rotation | None:
    """What the function is when it is called in this way. `facts` learns what that rests on."""
    count = sum(each is ... for _, each in call or ())
    if call is None or not 2 <= count <= 5:
        return None
    function = code.plain_function(function)
    if (function, call) not in _KNOWN or not _KNOWN[function, call][1](None):

        def run(tracer: Tracer) -> Any:
            inputs = [tracer.input(f"x{at}") for at in range(count)]
            return tracer.lower(tracer.run(function, *filled(call, inputs)))

        own = Facts()
        try:
            matches = {tracer: _match(tracer) for tracer in paths(Tracer, own, run)}
            require_one_dtype(list(matches))
            first, *others = set(matches.values())
            rotation = None if others else _confirm(first, function, call)
        except Untraceable:
            rotation = None
        _KNOWN[function, call] = rotation, own.test()
    rotation, holds = _KNOWN[function, call]
    facts.add(f"{facts.constant(holds)}(None)")
    return rotation
