"""Measures how far a quantized model's predictions are from the original's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from torch_blockops.checkpoints.load import load
from torch_blockops.checkpoints.source import Source
from torch_blockops.checkpoints.tokenizing import read_text, read_tokenizer, start_tokens, window_length

# A window's logits are widened this many rows at a time.
_ROWS = 128


@dataclass(frozen=True)
class Comparison:
    predictions: int
    context: int
    dtype: torch.dtype
    original_perplexity: float
    quantized_perplexity: float
    mean_kl: float
    top1_agreement: float


@torch.no_grad()
def compare(
    original: str, quantized: str, text: Path, context: int, device: torch.device, dtype: torch.dtype | None
) -> Comparison:
    """Run both models on consecutive windows of the text, in which each token but the first is predicted."""
    source = Source(original)
    # A wrong name is refused before the first model is loaded.
    Source(quantized)
    source.fetch_companions()
    folder = source.folder
    start, tokens = _tokenize(folder, text)
    reference = _load_language_model(original, device, dtype)
    candidate = _load_language_model(quantized, device, reference.dtype)
    config = reference.config.get_text_config()
    if (size := candidate.config.get_text_config().vocab_size) != config.vocab_size:
        raise ValueError(f"{quantized} has a vocabulary of {size} tokens, but {original} has {config.vocab_size}")
    if max(start + tokens) >= config.vocab_size:
        raise ValueError(f"the tokenizer in {folder} has more tokens than the model's {config.vocab_size}")
    context = window_length(context, config)
    step = context - len(start)
    windows = [start + tokens[first : first + step] for first in range(0, len(tokens), step)]
    windows = [window for window in windows if len(window) > 1]
    sums = torch.zeros(4, dtype=torch.float64)
    for window in tqdm(windows, desc="Comparing", unit="window", leave=False, disable=None):
        ids = torch.tensor(window, device=device)
        logits = [model(ids[None], use_cache=False).logits[0, :-1] for model in (reference, candidate)]
        for rows in zip(*(each.split(_ROWS) for each in (*logits, ids[1:])), strict=True):
            sums += _sums(*rows).cpu()
    predictions = sum(len(window) - 1 for window in windows)
    means = sums / predictions
    return Comparison(predictions, context, reference.dtype, *means[:2].exp().tolist(), *means[2:].tolist())


def _sums(original: Tensor, quantized: Tensor, targets: Tensor) -> Tensor:
    """Sum each model's loss, KL(original || quantized) and the agreements."""
    p, q = original.double().log_softmax(-1), quantized.double().log_softmax(-1)
    losses = [torch.nn.functional.nll_loss(each, targets, reduction="sum") for each in (p, q)]
    return torch.stack([*losses, (p.exp() * (p - q)).sum(), (p.argmax(-1) == q.argmax(-1)).double().sum()])


def _load_language_model(name: str, device: torch.device, dtype: torch.dtype | None) -> Any:
    model = load(name, device=device, dtype=dtype)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{name} holds a {type(model).__name__}, which is not a causal language model")
    return model


def _tokenize(folder: Path, path: Path) -> tuple[list[int], list[int]]:
    """Return the token that the tokenizer starts a text with, if it has one, and those of the file."""
    text, tokenizer = read_text(path), read_tokenizer(folder)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    if len(tokens) < 2:
        raise ValueError(f"{path} is too short: it must hold at least 2 tokens")
    return start_tokens(tokenizer), tokens
