"""A checkpoint's model with no more than one of its blocks in memory."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.checkpoints._compat import as_saved
from torch_blockops.checkpoints.assembly import assembled, unquantized_keys
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.source import Source
from torch_blockops.quantization.hollow import HollowMode, hollow, is_hollow


class StreamedModel:
    """The blocks of `model`, which are those named in `blocks`, are on the meta device unless they are held."""

    def __init__(
        self, skeleton: Any, source: Source, shards: Shards, blocks: list[str], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._skeleton, self._source, self._shards, self._dtype, self._device = skeleton, source, shards, dtype, device
        self._keys = {name: self._keys_of(name) for name in blocks}
        # A tensor whose block is not known from its name stays in memory, and goes into each block's assembly.
        self._others = set(shards.shapes).difference(*self._keys.values())
        self.model = self._assembled(self._others)
        self._names = {self.model.get_submodule(name): name for name in blocks}
        for block in self._names:
            block.to("meta")
        resident = [each for each in self.model.modules() if not any(each in own.modules() for own in self._names)]
        for module in resident:
            module._apply(lambda tensor: tensor.to(device), recurse=False)

    @contextmanager
    def holding(self, block: Module) -> Iterator[None]:
        name = self._names[block]
        keys = self._keys[name] | {key for key in self._others if f".{name.rpartition('.')[2]}." in key}
        loaded = self._assembled(keys).get_submodule(name)
        if absent := [key for key, tensor in loaded.state_dict().items() if is_hollow(tensor)]:
            raise ValueError(f"{self._source.folder} cannot be calibrated, since {name}.{absent[0]} is not found in it")
        for own, theirs in zip(block.modules(), loaded.to(self._device).modules(), strict=True):
            for table, values in zip(_compat.members(own)[:2], _compat.members(theirs)[:2], strict=True):
                table.update(values)
        del loaded
        try:
            yield
        finally:
            block.to("meta")

    def _keys_of(self, block: str) -> set[str]:
        own = self._skeleton.get_submodule(block).state_dict(prefix=f"{block}.")
        names = {*own, *as_saved(self._skeleton, dict(own))}
        names |= {name.removeprefix(f"{self._skeleton.base_model_prefix}.") for name in names}
        return names.intersection(self._shards.shapes)

    def _assembled(self, keys: Collection[str]) -> Any:
        """`transformers` renames, joins and casts the tensors as it would in a whole model."""
        state = {
            key: self._shards.read(key) if key in keys else hollow(self._shards.shapes[key], self._dtype)
            for key in unquantized_keys(self._skeleton, self._shards, ())
        }
        with torch.device("cpu"), _PartlyHollowMode():
            return assembled(self._skeleton, self._source, state, self._dtype)[0].requires_grad_(False).eval()


class _PartlyHollowMode(HollowMode):
    """An op on real tensors alone is computed, also if it writes to a large one."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_hollow, _compat.tree_leaves((args, kwargs)))):
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))
