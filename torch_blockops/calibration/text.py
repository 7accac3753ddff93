"""Turns a file of calibration text into batches."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints.files import first_line
from torch_blockops.checkpoints.tokenizing import read_text, start_tokens

Document = str | list[dict[str, Any]]


def read_documents(path: Path) -> dict[str, Document]:
    """Return each text or chat under the name of its place. A file is JSON Lines if its name ends in `.jsonl`."""
    text = read_text(path)
    if not text.strip():
        raise ValueError(f"{path} is empty")
    if path.suffix.lower() != ".jsonl":
        return {str(path): text}
    # Not `splitlines`, which also breaks at characters that a JSON string may hold.
    lines = {f"{path}, line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return {place: _document(place, line) for place, line in lines.items()}


def _document(place: str, line: str) -> Document:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place}, is not JSON: {getattr(error, 'msg', error)}") from error
    text, messages = (record.get(key) if isinstance(record, dict) else None for key in ("text", "messages"))
    if messages is None and isinstance(text, str):
        return text
    if isinstance(messages, list) and messages and all(isinstance(each, dict) and "role" in each for each in messages):
        return messages
    raise ValueError(f'{place}, must be an object with a string "text", or with "messages" that each have a "role"')


def token_batches(documents: dict[str, Document], tokenizer: Any, tokens: int, length: int) -> list[Tensor]:
    """Join the documents, and cut their first `tokens` into windows that each begin as the tokenizer begins a text."""
    start, stream = start_tokens(tokenizer), list[int]()
    for ids in _tokenized(documents, tokenizer, start):
        stream += ids
        if len(stream) >= tokens:
            break
    windows, at = list[Tensor](), 0
    while at < len(stream) and (room := min(length, tokens - sum(map(torch.numel, windows)))) > len(start):
        opening = [] if stream[at : at + len(start)] == start else start
        windows.append(torch.tensor([opening + stream[at : (at := at + room - len(opening))]]))
    return windows


def _tokenized(documents: dict[str, Document], tokenizer: Any, start: list[int]) -> Iterator[list[int]]:
    for place, document in documents.items():
        try:
            text = document if isinstance(document, str) else tokenizer.apply_chat_template(document, tokenize=False)
            ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        # A template can raise anything.
        except Exception as error:
            raise ValueError(f"{place}, cannot be tokenized: {first_line(error)}") from error
        yield start + ids if ids and isinstance(document, str) else ids
