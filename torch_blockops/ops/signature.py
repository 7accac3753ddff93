"""Sorts a call's arguments into its tensors and a key that stands for all the rest, in as little time as Python can.

Equal keys must mean that the dispatcher would hand the op the same values. Python's own equality is too loose for that:
it takes 1, 1.0 and True for one value, and 0.0 and -0.0 too.
"""

import operator
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, get_autocast_dtype, is_grad_enabled

# What `Signature.read` and `Form.key` raise for arguments that the op would not take, or whose shape is symbolic.
UNREADABLE = AttributeError, IndexError, OverflowError, RuntimeError, TypeError, struct.error

_MOST_FORMS = 1024
_SEQUENCES = frozenset((list, tuple, torch.Size))


def _picker(places: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    # For one index, `itemgetter` would not return a tuple.
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Form:
    """Where the tensors, the floats and the other values lie, in all calls that pass the same keywords and types."""

    def __init__(self, types: Sequence[type]) -> None:
        self.tensor_places = [place for place, each in enumerate(types) if each is Tensor]
        floats = [place for place, each in enumerate(types) if each is float]
        others = [place for place, each in enumerate(types) if each not in (Tensor, float, type(None))]
        self.tensors, self._floats, self._others = _picker(self.tensor_places), _picker(floats), _picker(others)
        self._bits = struct.Struct(f"{len(floats)}d").pack

    def key(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        floats = self._bits(*self._floats(values))
        return self, values[0].shape, is_grad_enabled(), get_autocast_dtype("cuda"), floats, self._others(values)


class Signature:
    """The arguments of one op."""

    def __init__(self, schema: torch.FunctionSchema) -> None:
        self.schema = schema
        self._positional = [each for each in schema.arguments if not each.kwarg_only]
        self._keywords = [each for each in schema.arguments if each.kwarg_only]
        self._floats = {each.name for each in schema.arguments if str(each.type) in ("float", "Optional[float]")}
        self._lists = [place for place, each in enumerate(self._positional) if isinstance(each.type, torch.ListType)]
        self._forms: dict[tuple[Any, ...], Form] = {}
        self.tensor_lists = [place for place in self._lists if str(self._positional[place].type) == "List[Tensor]"]
        self.mutated = [place for place, each in enumerate(schema.arguments) if each.is_write]

    def with_defaults(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The dispatcher drops the arguments that have their default value."""
        args = *args, *(each.default_value for each in self._positional[len(args) :])
        return args, {each.name: kwargs.get(each.name, each.default_value) for each in self._keywords}

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Form, tuple[Any, ...]]:
        """The values are the arguments, with each list's length in its place, and then the lists' elements."""
        values = (*args, *kwargs.values()) if kwargs else args
        if self._lists:
            flat = [*values]
            for place in self._lists:
                elements = flat[place]
                if type(elements) not in _SEQUENCES:
                    raise TypeError
                flat[place] = len(elements)
                flat += elements
            values = tuple(flat)
        outline = len(args), *kwargs, *map(type, values)
        return self._forms.get(outline) or self._new_form(outline, len(args), kwargs), values

    def _new_form(self, outline: tuple[Any, ...], count: int, keywords: Collection[str]) -> Form:
        names = [*(each.name for each in self._positional[:count]), *keywords]
        start = 1 + len(keywords)
        # A tensor's exact type is for the guards to compare, and the dispatcher takes an int for a float.
        types = [Tensor if issubclass(each, Tensor) else each for each in outline[start:]]
        for place, name in enumerate(names):
            if types[place] is int and name in self._floats:
                types[place] = float
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
        form = self._forms[outline] = self._forms.setdefault((*outline[:start], *types), Form(types))
        return form
