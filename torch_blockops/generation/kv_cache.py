"""Keys and values at fixed addresses, filled from the prefill's `DynamicCache` and handed back to it at the end."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from torch_blockops.generation.launches import WIDEST_FUSED_HEAD
from torch_blockops.generation.workspace import Workspace

_SMALLEST_CAPACITY = 256
# Room is made for this many new tokens at a time, or for more as the sequence gets long.
_ROOM = 512


def capacity_for(length: int, last_length: float) -> int:
    """The next of 256, 384, 512, 768 and so on, so that prompts of about one length share a graph.

    It depends on this call alone, because it steers the order of attention's sums and so the result's bits.
    """
    needed, power = min(length + _ROOM, last_length), _SMALLEST_CAPACITY
    while power * 3 // 2 < needed:
        power *= 2
    return power if power >= needed else power * 3 // 2


def _runs(first: int, end: int, slots: int) -> Iterator[tuple[slice, slice]]:
    """Tokens `first` to `end` as at most two runs: each one's place among those tokens, and its slots."""
    token = first
    while token < end:
        slot = token % slots
        count = min(end - token, slots - slot)
        yield slice(token - first, token - first + count), slice(slot, slot + count)
        token += count


class KVCache:
    """`layers` holds each layer's keys and values, `[B, KV, slots, D]`. Token i is in slot `i % slots`."""

    def __init__(
        self, sources: dict[int, Any], capacity: int, spare_slots: int, workspace: Workspace, consumes: bool
    ) -> None:
        """A ring has `spare_slots` beyond its window, so that steps past the end overwrite nothing of value."""
        self._sources, self._workspace, self.capacity = sources, workspace, capacity
        self._prefilled: int = next(iter(sources.values())).get_seq_length()
        self._rings = {at: each.sliding_window + spare_slots for at, each in sources.items() if each.is_sliding}
        self.layers: dict[int, Sequence[Tensor]] = {}
        for index, layer in sources.items():
            self.layers[index] = self._allocate(index, layer.keys)
            for held, given in zip(self.layers[index], (layer.keys, layer.values), strict=True):
                for part, slots in _runs(self._prefilled - given.shape[2], self._prefilled, held.shape[2]):
                    held[:, :, slots] = given[:, :, part]
            if consumes:
                # Layer by layer, so that the prompt's keys are never all held twice.
                layer.keys = layer.values = None

    def _allocate(self, index: int, like: Tensor, before: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        batch, heads, _, head_dim = like.shape
        shape = batch, heads, min(self.capacity, self._rings.get(index, self.capacity)), head_dim
        pair = [self._workspace.tensor((name, index), shape, like.dtype) for name in ("keys", "values")]
        if head_dim > WIDEST_FUSED_HEAD and not any(each is pair[1] for each in before):
            # Such heads multiply the empty slots too, by zero.
            pair[1].zero_()
        return pair

    def grow(self, capacity: int) -> None:
        self.capacity = capacity
        for index, before in self.layers.items():
            self.layers[index] = self._allocate(index, before[0], before)
            for new, old in zip(self.layers[index], before, strict=True):
                # A ring that has wrapped already has its full size.
                if new is not old:
                    new[:, :, : old.shape[2]] = old

    def hand_back(self, count: int) -> None:
        """Append the first `count` new tokens to the source, which gets copies."""
        end = self._prefilled + count
        for layer, held in zip(self._sources.values(), self.layers.values(), strict=True):
            kept = min(count, layer.sliding_window - 1) if layer.is_sliding else count
            if kept < count:
                layer.cumulative_length += count - kept
            for _, slots in _runs(end - kept, end, held[0].shape[2]):
                layer.update(*(each[:, :, slots] for each in held))
