"""The tensors of a checkpoint, in one safetensors file or several."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from torch_blockops.checkpoints.folder import read_json, write_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Shards:
    """Reads every header at once, so that a missing or truncated file is found before any work is done."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.keys: dict[Path, list[str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._dtypes: dict[str, str] = {}
        for path, listed in _listing(folder).items():
            with _opened(path) as file:
                held = file.keys()
                if absent := sorted(listed - set(held)):
                    raise ValueError(f"{path} has no tensor {absent[0]}, though {_INDEX} puts it there")
                self.keys[path] = sorted(listed or held)
                for key in self.keys[path]:
                    header = file.get_slice(key)
                    self.shapes[key], self._dtypes[key] = tuple(header.get_shape()), header.get_dtype()
        self._paths = {key: path for path, keys in self.keys.items() for key in keys}

    def __contains__(self, key: str) -> bool:
        return key in self._paths

    def describe(self, key: str) -> str:
        return f"{key} in {self._paths[key]}"

    def holds_codes(self, key: str) -> bool:
        return self._dtypes[key] not in ("BF16", "F16", "F32", "F64")

    def read(self, key: str) -> Tensor:
        """Return a copy on the CPU. The file is mapped anew each time, so that its pages do not pile up in memory."""
        with _opened(self._paths[key]) as file:
            tensor = file.get_tensor(key).clone()
        if tensor.is_floating_point() and _holds_nan(tensor):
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
        name = _SINGLE if self._count == 1 else f"model-{self._written:05}-of-{self._count:05}.safetensors"
        try:
            save_file(tensors, self._folder / name, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {name}: {error}") from error
        # The library makes its files private, whatever the umask.
        (self._folder / name).chmod(self._folder.stat().st_mode & 0o666)
        self._files |= dict.fromkeys(tensors, name)
        self._bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._written == self._count > 1:
            write_json(self._folder / _INDEX, {"metadata": {"total_size": self._bytes}, "weight_map": self._files})


def _holds_nan(tensor: Tensor) -> bool:
    return any(piece.isnan().any() for piece in tensor.flatten().split(1 << 24))


def _listing(folder: Path) -> dict[Path, set[str]]:
    """Return the files, each with the tensors that the index, if there is one, puts in it."""
    if (folder / _SINGLE).exists():
        return {folder / _SINGLE: set()}
    if not (folder / _INDEX).exists():
        raise FileNotFoundError(f"{folder} has neither {_SINGLE} nor {_INDEX}; pickled weights are never read")
    files = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise ValueError(f"{folder / _INDEX} has no weight_map")
    listing: dict[Path, set[str]] = {}
    for key, name in files.items():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{folder / _INDEX} puts {key} in {name!r}, which is not the name of a file beside it")
        listing.setdefault(folder / name, set()).add(key)
    return dict(sorted(listing.items()))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error
