"""Where a checkpoint comes from: a folder, or a model on the Hub, of which each file is fetched when it is needed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch_blockops.checkpoints import companions
from torch_blockops.checkpoints.files import first_line


class Source:
    def __init__(
        self, folder_or_name: str | os.PathLike[str], subfolder: str = "", code_revision: str | None = None, **hub: Any
    ) -> None:
        """`hub` holds keywords of `hf_hub_download`, which a folder has no use for."""
        self._root = path = Path(folder_or_name).expanduser()
        self.folder, self._subfolder, self._hub = path / subfolder, Path(subfolder), hub
        self._code_revision = code_revision
        self._repository: str | None = None
        if (self.folder / "adapter_config.json").exists() and not (self.folder / "config.json").exists():
            raise FileNotFoundError(
                f"{self.folder} has an adapter and no config.json; load its base model, and give that to "
                "PeftModel.from_pretrained"
            )
        if path.is_dir():
            return
        if path.exists():
            raise NotADirectoryError(f"{path} is a file, but must be a model's folder")
        if not isinstance(folder_or_name, str) or path.is_absolute() or folder_or_name.startswith((".", "~")):
            raise FileNotFoundError(f"{path} does not exist")
        from huggingface_hub import hf_hub_download

        self._repository = folder_or_name
        with self._downloading():
            config = Path(hf_hub_download(folder_or_name, (self._subfolder / "config.json").as_posix(), **hub))
        self.folder, self._root = config.parent, config.parents[len(self._subfolder.parts)]
        # The root is named for its commit, to which the other files are then held.
        self._hub = hub | {"revision": self._root.name}

    def file(self, name: str) -> Path:
        """Return the path of a file, which does not exist if the model has none or, offline, if it is not cached."""
        if self._repository:
            from huggingface_hub import errors, hf_hub_download

            with self._downloading(), suppress(errors.EntryNotFoundError):
                hf_hub_download(self._repository, (self._subfolder / name).as_posix(), **self._hub)
        return self.folder / name

    def remote_class(self, reference: str) -> Any:
        """Run the checkpoint's own code, and return the class that an entry of its `auto_map` names."""
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        # As in `from_pretrained`, the code lies beside a subfolder, and another repository's is its latest.
        hub = {name: value for name, value in self._hub.items() if name != "revision" or "--" not in reference}
        place = self._repository or self._root
        return get_class_from_dynamic_module(reference, place, code_revision=self._code_revision, **hub)

    def fetch_companions(self) -> bool:
        """Return False if the Hub is out of reach, so that the cache may lack some of them."""
        if not self._repository:
            return True
        from huggingface_hub import errors, is_offline_mode, snapshot_download

        # The numbered folders are those of sentence-transformers. The ignored ones hold copies for other programs.
        wanted, copies = [*companions.PATTERNS, "[0-9]*_*/*"], ["original/*", "onnx/*"]
        with self._downloading(), suppress(errors.LocalEntryNotFoundError):
            # Given a commit, some releases of the client do not turn to the cache when the Hub is out of reach.
            if Path(snapshot_download(self._repository, allow_patterns=wanted, ignore_patterns=copies)) != self.folder:
                raise OSError("it changed during the download")
            return not is_offline_mode()
        return False

    @contextmanager
    def _downloading(self) -> Iterator[None]:
        try:
            yield
        # The client's errors have no common base.
        except Exception as error:
            reason = first_line(error)
            raise OSError(f"{self._repository} is not a folder, and cannot be downloaded: {reason}") from error
