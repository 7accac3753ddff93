"""Whether a table of cos or sin holds each angle twice, as our rotation needs. A hook or untraced code may change it.

Comparing its halves waits for the GPU. So the module that is known to make such tables vouches for them, and only
another table, or one that may have been written to since, is compared.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_blockops import _compat
from torch_blockops.tracing.graph import leaves


class _Answer(NamedTuple):
    state: tuple[Any, ...]
    is_doubled: bool
    was_compared: bool


# By the id of a living table. An attribute would travel with the table's copies.
_ANSWERS: dict[int, _Answer] = {}


def members(x: Any, interleaved: bool) -> tuple[Any, Any]:
    """The first and the second of each pair."""
    half = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def _state(table: Tensor, interleaved: bool) -> tuple[Any, ...]:
    return interleaved, table.data_ptr(), None if table.is_inference() else _compat.version_of(table)


def _remember(table: Tensor, interleaved: bool, is_doubled: bool, was_compared: bool) -> None:
    if id(table) not in _ANSWERS:
        weakref.finalize(table, _ANSWERS.pop, id(table), None)
    _ANSWERS[id(table)] = _Answer(_state(table, interleaved), is_doubled, was_compared)


def _is_real(table: Any) -> bool:
    return type(table) is Tensor and not table.is_meta and not _compat.in_transform()


def vouched_for(table: Any, interleaved: bool) -> Any:
    """For a new table that holds each angle twice."""
    if not _is_real(table):
        return table
    if table.is_inference():
        # An inference tensor has no version, by which a later write would show.
        with torch.inference_mode(False):
            table = table.clone()
    _remember(table, interleaved, True, was_compared=False)
    return table


def doubt(arguments: Any) -> None:
    """Have any tables among these compared. A hook may write through `.data`, which leaves the version as it was."""
    for each in leaves(arguments):
        if (answer := _ANSWERS.get(id(each))) is not None and not answer.was_compared:
            _ANSWERS.pop(id(each), None)


def is_doubled(table: Tensor, interleaved: bool) -> bool:
    """Of all the layers, at most the first waits for the GPU. A table that cannot be read is taken on trust."""
    answer = _ANSWERS.get(id(table))
    if answer is not None and answer.state == _state(table, interleaved):
        return answer.is_doubled
    if not _is_real(table) or (table.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    are_equal = torch.equal(*members(table.detach(), interleaved))
    _remember(table, interleaved, are_equal, was_compared=True)
    return are_equal
