"""Reads and writes a checkpoint's JSON files, with errors of one line."""

import json
import os
from pathlib import Path
from typing import Any

_LFS_POINTER = b"version https://git-lfs"


def check_not_a_stub(path: Path) -> None:
    """Raise for a link to nothing, or for what Git leaves in place of a large file."""
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a link to {os.readlink(path)}, which does not exist")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ValueError(f"{path} is only a Git LFS pointer; run git lfs pull")


def read_json(path: Path) -> dict[str, Any]:
    check_not_a_stub(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, but must hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def first_line(error: BaseException) -> str:
    """Another library's reason, without the advice that follows it."""
    if isinstance(error, KeyError):
        return f"{error} is unknown or missing"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
