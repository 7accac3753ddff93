"""Reads a text file, and the tokenizer in a checkpoint's folder."""

from pathlib import Path
from typing import Any

from torch_blockops.checkpoints.files import first_line, read_json

# As RoBERTa's do, their positions start at 2.
_COUNT_AFTER_PADDING = "camembert", "data2vec-text", "xmod"


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds zero bytes, as UTF-16 does")
    return text


def read_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # The tokenizer reads this file too, and would get the blame for it.
    read_json(folder / "config.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # The Rust library raises plain `Exception`.
    except Exception as error:
        raise ValueError(f"{folder} has no tokenizer that can be read: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{folder} has no tokenizer that can be read: its vocabulary is missing")
    return tokenizer


def window_length(wanted: int, config: Any) -> int:
    """Or less, if the model takes no more."""
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or wanted
    return min(wanted, limit - 2 * ("roberta" in config.model_type or config.model_type in _COUNT_AFTER_PADDING))


def start_tokens(tokenizer: Any) -> list[int]:
    """The token that the tokenizer starts a text with, if it has one."""
    return [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
