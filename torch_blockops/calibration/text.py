"""Turns a file of calibration text into batches."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints.files import first_line
from torch_blockops.checkpoints.tokenizing import read_text, start_tokens

Document = str | list[dict[str, Any]]
# A tokenizer takes over a hundred times a text's memory, so a long one goes in pieces, cut at a line's end if it can.
_PIECE = re.compile(r".{1,200000}(?:\Z|\n)|.{200000}", re.DOTALL)
_RECORD_START = re.compile(r'\s*\{.*"(text|messages)"\s*:')
# An array of objects, or an object that is spread over lines.
_WHOLE_START = re.compile(r'\s*(\[\s*\{|\{[ \t]*\n)\s*"')
_LINES_SUFFIXES = ".jsonl", ".ndjson"
# Some chat templates print today's date, which would change the result from day to day.
_FIXED_DATE = "{% macro strftime_now(form) %}01 Jan 2025{% endmacro %}"


def read_documents(path: Path) -> dict[str, Document]:
    """Return each text or chat under the name of its place. The file's name or its start marks JSON."""
    text = read_text(path)
    if not text.strip():
        raise ValueError(f"{path} is empty")
    suffix = path.suffix.lower()
    if suffix not in _LINES_SUFFIXES and (_WHOLE_START.match(text) or (suffix == ".json" and text.lstrip()[0] == "[")):
        whole = _parsed(str(path), text)
        items = enumerate(whole if isinstance(whole, list) else [whole], 1)
        return {(place := f"{path}, item {number}"): _document(place, item) for number, item in items}
    if suffix not in (".json", *_LINES_SUFFIXES) and not _RECORD_START.match(text):
        return {str(path): text}
    # Not `splitlines`, which also breaks at characters that a JSON string may hold.
    lines = {f"{path}, line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return {place: _document(place, _parsed(f"{place},", line)) for place, line in lines.items()}


def _parsed(subject: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        # Within one line, its own count of lines would mislead.
        reason = error if "\n" in text else getattr(error, "msg", error)
        raise ValueError(f"{subject} is not JSON: {reason}") from error


def _document(place: str, record: Any) -> Document:
    text, messages = (record.get(key) if isinstance(record, dict) else None for key in ("text", "messages"))
    if messages is None and isinstance(text, str):
        return text
    if isinstance(messages, list) and messages and all(isinstance(each, dict) and "role" in each for each in messages):
        if not any(each.get("content") for each in messages):
            raise ValueError(f'{place}, has no message with a "content"')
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
            if isinstance(document, str):
                text, opening = document, start
            else:
                template = _FIXED_DATE + tokenizer.get_chat_template()
                text, opening = tokenizer.apply_chat_template(document, chat_template=template, tokenize=False), []
            for piece in _PIECE.finditer(text):
                if ids := tokenizer(piece[0], add_special_tokens=False, verbose=False).input_ids:
                    yield ids if ids[: len(opening)] == opening else opening + ids
                    opening = []
        # A template can raise anything.
        except Exception as error:
            raise ValueError(f"{place}, cannot be tokenized: {first_line(error)}") from error
