"""The tensors of a checkpoint, in one safetensors file or several."""

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints._compat import hangs_if_mapped, renamed
from torch_blockops.checkpoints.files import check_not_a_stub, read_json, write_json
from torch_blockops.checkpoints.source import Source

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Shards:
    """Reads every header at once, so that a missing or truncated file is found before any work is done."""

    def __init__(
        self,
        source: Source,
        variant: str | None = None,
        key_mapping: dict[str, str] | None = None,
        disable_mmap: bool | None = None,
    ) -> None:
        self.folder = source.folder
        self.keys: dict[Path, list[str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        # Each tensor's file, and its name there.
        self._places: dict[str, tuple[Path, str]] = {}
        self._kept: Callable[[str], Tensor] | None = None
        self._maps = not (hangs_if_mapped(self.folder) if disable_mmap is None else disable_mmap)
        self._opened = functools.partial(_opened, backend="mmap" if self._maps else "pread")
        for path, listed in _listing(source, variant).items():
            check_not_a_stub(path)
            with self._opened(path) as file:
                held = file.keys()
                if absent := sorted(listed - set(held)):
                    raise ValueError(f"{path} has no tensor {absent[0]}, though the index puts it there")
                names = renamed(sorted(listed or held), key_mapping or {})
                self.keys[path] = list(names.values())
                for stored, key in names.items():
                    if key in self:
                        raise ValueError(f"key_mapping gives both {self.describe(key)} and {stored} the name {key}")
                    header, self._places[key] = file.get_slice(stored), (path, stored)
                    self.shapes[key], self.dtypes[key] = tuple(header.get_shape()), header.get_dtype()

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def disregard(self, keys: Collection[str]) -> None:
        for key in keys:
            self.keys[self._places.pop(key)[0]].remove(key)
            del self.shapes[key], self.dtypes[key]

    def describe(self, key: str) -> str:
        path, stored = self._places[key]
        return f"{stored} in {path}"

    def holds_codes(self, key: str) -> bool:
        return self.dtypes[key] not in ("BF16", "F16", "F32", "F64")

    def nbytes(self, key: str) -> int:
        bits = re.search(r"\d+", self.dtypes[key])
        return math.prod(self.shapes[key]) * (int(bits[0]) if bits else 8) // 8

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        """For many small reads, each of which would parse a long header. Meanwhile what is read stays in memory."""
        outer = self._kept
        with ExitStack() as stack:
            opened = functools.cache(lambda path: stack.enter_context(self._opened(path)))

            def tensor(key: str) -> Tensor:
                path, stored = self._places[key]
                # The stack would blame the file that it opened last.
                with _blamed(path):
                    return opened(path).get_tensor(stored)

            # Without a map, each expert would read the whole of its stack again.
            self._kept = outer or functools.cache(tensor)
            try:
                yield
            finally:
                self._kept = outer

    def kept_mapped(self) -> AbstractContextManager[None]:
        """The same if it costs only pages of the files, which the system can take back."""
        return self.kept_open() if self._maps else nullcontext()

    def mapped(self, key: str) -> Tensor:
        """Return a tensor that lies in the file, so that only the pages that are used are read, unless maps are off."""
        if self._kept:
            return self._kept(key)
        path, stored = self._places[key]
        with self._opened(path) as file:
            return file.get_tensor(stored)

    def read(self, key: str, index: Any = ..., device: torch.device | str = "cpu") -> Tensor:
        """Return a copy of a tensor, or of a part of it."""
        tensor = self.mapped(key)[index].to(device, copy=True, memory_format=torch.contiguous_format)
        if holds_nan(tensor):
            raise ValueError(f"{self.describe(key)} holds NaN")
        return tensor


class ShardWriter:
    def __init__(self, folder: Path, count: int) -> None:
        self._folder, self._count, self._written = folder, count, 0
        self._files: dict[str, str] = {}
        self._bytes = 0

    def write(self, tensors: dict[str, Tensor]) -> None:
        """Write the next shard, and after the last of several their index."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        self._written += 1
        name = SINGLE if self._count == 1 else f"model-{self._written:05}-of-{self._count:05}.safetensors"
        try:
            save_file(tensors, self._folder / name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {name}: {error}") from error
        # The library makes its files private, whatever the umask.
        (self._folder / name).chmod(self._folder.stat().st_mode & 0o666)
        self._files |= dict.fromkeys(tensors, name)
        self._bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._written == self._count > 1:
            write_json(self._folder / INDEX, {"metadata": {"total_size": self._bytes}, "weight_map": self._files})


def holds_nan(tensor: Tensor) -> bool:
    pieces = tensor.flatten().split(1 << 24) if tensor.numel() and tensor.is_floating_point() else ()
    if tensor.dtype is torch.float8_e4m3fn:
        # The CPU's `isnan` would convert each value.
        return any((piece.view(torch.uint8) | 0x80).max() == 0xFF for piece in pieces)
    # A maximum is NaN if any value is, and needs no mask.
    return any((piece.float() if tensor.itemsize == 1 else piece).amax().isnan() for piece in pieces)


def _listing(source: Source, variant: str | None) -> dict[Path, set[str]]:
    """Return the files that `transformers` would read, each with the tensors that an index puts in it."""
    config = source.folder / "config.json"
    # A variant's name comes before the last suffix.
    single, index = (f".{variant}.".join(name.rsplit(".", 1)) if variant else name for name in (SINGLE, INDEX))
    if (named := read_json(config).get("transformers_weights")) is None:
        first = next((path for path in map(source.file, (single, index)) if path.exists() or path.is_symlink()), None)
    elif _is_file_name(named) and named.endswith((".safetensors", ".safetensors.index.json")):
        first = source.file(named)
    else:
        raise ValueError(f"{config} has transformers_weights {named!r}, which is not a safetensors file beside it")
    if first is None:
        other = min((path.name for path in source.folder.glob("*.safetensors")), default=None)
        note = f"it has {other}, but shards need their index, and a variant its name"
        raise FileNotFoundError(
            f"{source.folder} has neither {single} nor {index}; {note if other else 'pickled weights are never read'}"
        )
    if first.suffix == ".safetensors":
        return {first: set()}
    files = read_json(first).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise ValueError(f"{first} has no weight_map")
    listing: dict[str, set[str]] = {}
    for key, name in files.items():
        if not _is_file_name(name):
            raise ValueError(f"{first} puts {key} in {name!r}, which is not the name of a file beside it")
        listing.setdefault(name, set()).add(key)
    return {source.file(name): keys for name, keys in sorted(listing.items())}


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name


@contextmanager
def _opened(path: Path, backend: str) -> Iterator[Any]:
    from safetensors import safe_open

    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    with _blamed(path), safe_open(path, "pt", backend=backend) as file:
        yield file


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error
