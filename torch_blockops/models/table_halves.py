"""Whether a table of cos or sin holds each angle twice, as our rotation needs. A hook or untraced code may change it.

Comparing its halves waits for the GPU. So the module that is known to make such tables marks them, and only a table
without a mark, or one that was written to since, is compared.
"""

from typing import Any

import torch
from torch import Tensor

from torch_blockops import _compat

_MARK, _ANSWER = "_blockops_half", "_blockops_is_doubled"
_UNMARKED = None, None, None, None


def members(x: Any, interleaved: bool) -> tuple[Any, Any]:
    """The first and the second of each pair."""
    half = x.shape[-1] // 2
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def can_be_marked(table: Any) -> bool:
    """A mark's half is cut off from tangents."""
    if _compat.in_transform() or _compat.may_have_tangents() or type(table) is not Tensor:
        return False
    return table.is_cuda or table.is_cpu


def marked(table: Tensor, interleaved: bool) -> Tensor:
    """For a new table that holds each angle twice."""
    if table.is_inference():
        # An inference tensor has no version, by which a later write would show.
        with torch.inference_mode(False):
            table = table.clone()
    # A view of the table itself would refer back to it, and neither would ever be freed.
    alias = table.detach()
    half = alias[..., ::2] if interleaved else alias[..., : table.shape[-1] // 2]
    # A plain tuple, so that `torch.load` takes a table that was saved.
    vars(table)[_MARK] = half, interleaved, table.data_ptr(), _compat.version_of(table)
    return table


def marked_half(table: Tensor, interleaved: bool) -> Tensor | None:
    """One value for each pair, if the table is still as it was marked."""
    half, pairing, address, version = table.__dict__.get(_MARK, _UNMARKED)
    is_same = pairing is interleaved and address == table.data_ptr() and version == _compat.version_of(table)
    return half if is_same else None


def has_values(table: Tensor) -> bool:
    if _compat.in_transform() or type(table) is not Tensor or table.is_meta:
        return False
    return not (table.is_cuda and torch.cuda.is_current_stream_capturing())


def is_doubled(table: Tensor, interleaved: bool) -> bool:
    """The table keeps the answer, so that of all the layers only the first waits for the GPU."""
    question = interleaved, None if table.is_inference() else _compat.version_of(table)
    if vars(table).get(_ANSWER, (None,))[0] != question:
        vars(table)[_ANSWER] = question, torch.equal(*members(table.detach(), interleaved))
    return vars(table)[_ANSWER][1]
