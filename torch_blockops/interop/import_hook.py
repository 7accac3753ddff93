"""Imports one module as soon as the program has imported another."""

import importlib
import sys
import warnings
from typing import Any, NamedTuple

from torch_blockops._compat import MissingPrivateName


def _follow(follower: str) -> None:
    try:
        importlib.import_module(follower)
    except MissingPrivateName as error:
        # The import that led here is the program's own, and must not fail on our account.
        warnings.warn(f"{error}, so {follower} is off", stacklevel=1)


class _Loader(NamedTuple):
    original: Any
    follower: str

    def create_module(self, spec: Any) -> Any:
        return self.original.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.original
        self.original.exec_module(module)
        _follow(self.follower)


class _Finder(NamedTuple):
    leader: str
    follower: str

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == self.leader:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = _Loader(spec.loader, self.follower)  # type: ignore[assignment]
                    return spec
        return None


def import_after(leader: str, follower: str) -> None:
    if sys.modules.get(leader):
        _follow(follower)
    elif (finder := _Finder(leader, follower)) not in sys.meta_path:
        # It is never removed, since another thread may be walking the list.
        sys.meta_path.insert(0, finder)
