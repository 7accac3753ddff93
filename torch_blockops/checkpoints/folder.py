"""Finds a checkpoint's folder, and the files in it that are not weights."""

import json
import os
from pathlib import Path
from typing import Any

# Configurations, tokenizers and licences. Neither code nor pickles are among them.
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "LICENSE*", "NOTICE*")
_TEMPLATES = "additional_chat_templates/*.jinja"


def find_folder(folder_or_name: str | os.PathLike[str]) -> Path:
    """Return the folder itself, or download the model of that name into the Hub's cache."""
    path = Path(folder_or_name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file, but must be a model's folder")
    if not isinstance(folder_or_name, str) or path.is_absolute() or folder_or_name.startswith((".", "~")):
        raise FileNotFoundError(f"{path} does not exist")
    from huggingface_hub import snapshot_download

    # Some repositories hold their weights a second time, for other programs.
    copies = ["consolidated*", "original/*", "onnx/*"]
    try:
        return Path(
            snapshot_download(folder_or_name, allow_patterns=["*.safetensors", *_COMPANIONS], ignore_patterns=copies)
        )
    # The client's errors have no common base.
    except Exception as error:
        raise OSError(f"{folder_or_name} is not a folder, and cannot be downloaded: {first_line(error)}") from error


def companion_files(folder: Path) -> list[Path]:
    found = {path for pattern in (*_COMPANIONS, _TEMPLATES) for path in folder.glob(pattern) if path.is_file()}
    return sorted(path for path in found if not path.name.endswith(".index.json"))


def read_json(path: Path) -> dict[str, Any]:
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
