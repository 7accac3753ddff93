"""The files of a checkpoint that are not its weights."""

import json
from fnmatch import fnmatch
from pathlib import Path

from torch_blockops.checkpoints.files import check_not_a_stub

# Configurations, tokenizers, licences and an adapter. Neither code nor pickles are among them.
PATTERNS = (
    *("*.json", "*.txt", "*.model", "*.model.v*", "*.spm", "*.codes", "*.tiktoken", "*.jinja"),
    *("LICENSE*", "NOTICE*", "adapter_model.safetensors"),
)
_TEMPLATES = "additional_chat_templates"
# A folder may hold other JSON files that no reader opens, and those need not be valid.
_READ_AS_JSON = (
    *("*config.json", "modules.json", "chat_template.json"),
    *("tokenizer.json", "tekken.json", "vocab.json", "*_tokens*.json"),
)


def companion_files(folder: Path) -> list[Path]:
    """Raise if one of them is a link or a pointer to nothing, or is cut short."""
    found = [path for path in folder.iterdir() if any(fnmatch(path.name, pattern) for pattern in PATTERNS)]
    found = [path for path in found if not path.name.endswith(".index.json") and not path.name.startswith(".")]
    for path in found:
        _check(path)
    for name in (_TEMPLATES, *_module_folders(folder / "modules.json")):
        found += _checked_tree(folder / name)
    return sorted({path for path in found if path.is_file()})


def left_behind(folder: Path, used: list[Path]) -> list[str]:
    """Name the visible files and folders that hold none of `used`."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    return sorted(names - {path.relative_to(folder).parts[0] for path in used})


def _checked_tree(path: Path) -> list[Path]:
    """Unlike `rglob`, it follows links to folders."""
    _check(path)
    return [each for child in path.iterdir() for each in _checked_tree(child)] if path.is_dir() else [path]


def _module_folders(path: Path) -> list[str]:
    """Those of a sentence-transformers model, which hold its pooling and its projections."""
    if not path.exists():
        return []
    try:
        folders = [Path(module["path"]) for module in json.loads(path.read_bytes())]
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} must hold a list of modules, each with a path") from error
    if outside := [each for each in folders if each.is_absolute() or ".." in each.parts]:
        raise ValueError(f"{path} names {outside[0]}, which is outside its folder")
    return [str(each) for each in folders if each.parts]


def _check(path: Path) -> None:
    check_not_a_stub(path)
    if path.is_file() and any(fnmatch(path.name, pattern) for pattern in _READ_AS_JSON):
        try:
            json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
