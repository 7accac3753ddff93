"""The batches that a caller gives for calibration."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_blockops.calibration.fit import FEWEST_TOKENS
from torch_blockops.quantization._compat import outermost_pretrained_models

_TRIAL_TOKENS = 16
_PER_TOKEN = "input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"


@dataclass(frozen=True)
class Batch:
    args: tuple[Tensor, ...]
    kwargs: dict[str, Any]
    # For each position of each sequence, whether it holds a token and not padding. On the CPU.
    is_token: Tensor

    def run(self, model: torch.nn.Module, device: torch.device) -> None:
        kwargs = {name: each.to(device) if isinstance(each, Tensor) else each for name, each in self.kwargs.items()}
        model(*(each.to(device) for each in self.args), **kwargs)

    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Tensor)]

    def tokens_of(self, values: Tensor) -> Tensor:
        """`values` has a row for each position. Return those that are not padding, as a matrix."""
        rows = values.reshape(self.is_token.numel(), -1)
        return rows if self.is_token.all() else rows[self.is_token.flatten().to(rows.device)]

    def shortened(self) -> "Batch":
        """A few tokens, unless the batch holds something that cannot be cut with them, such as an image."""
        if (tensors := self._per_token()) is None:
            return self
        row, first = self.is_token.nonzero()[0].tolist()
        part = slice(row, row + 1), slice(first, first + _TRIAL_TOKENS)
        kwargs = self.kwargs | {name: each[part] for name, each in tensors.items()}
        return Batch(tuple(each[part] for each in self.args), kwargs, self.is_token[part])

    def _per_token(self) -> dict[str, Tensor] | None:
        """The keywords that are tensors, if each of them has a value for each position."""
        tensors = {name: each for name, each in self.kwargs.items() if isinstance(each, Tensor)}
        if any(name not in _PER_TOKEN or each.shape[:2] != self.is_token.shape for name, each in tensors.items()):
            return None
        return tensors

    def _form(self) -> Any:
        """Batches of equal form can be joined. None if this one cannot be."""
        tensors = self._per_token()
        options = {name: each for name, each in self.kwargs.items() if not isinstance(each, Tensor)}
        # Positions may mark packed texts, which some models allow only in a single row.
        if tensors is None or "position_ids" in tensors or any(type(each) is not bool for each in options.values()):
            return None
        return options, list(tensors), [(each.shape[1:], each.dtype, each.device) for each in self.tensors()]


def joined_batches(batches: list[Batch], positions: int) -> list[Batch]:
    """Join neighbours of one length, up to so many positions."""
    result = batches[:1]
    for batch in batches[1:]:
        last, form = result[-1], batch._form()
        if form is None or form != last._form() or last.is_token.numel() + batch.is_token.numel() > positions:
            result.append(batch)
            continue
        args = tuple(map(torch.cat, zip(last.args, batch.args, strict=True)))
        tensors = {name: torch.cat([last.kwargs[name], each]) for name, each in (batch._per_token() or {}).items()}
        result[-1] = Batch(args, batch.kwargs | tensors, torch.cat([last.is_token, batch.is_token]))
    return result


def checked_batches(model: torch.nn.Module, calibration: Any) -> list[Batch]:
    if isinstance(calibration, str | bytes | Tensor | Mapping) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"blockops.quantize: calibration is a {type(calibration).__name__}, but must be an iterable of batches, "
            "such as [tokenizer(text, return_tensors='pt')]"
        )
    inner = next(outermost_pretrained_models(model), None)
    if inner is not None and inner.config.is_encoder_decoder:
        raise ValueError(f"blockops.quantize: {type(inner).__name__} has an encoder, so it cannot be calibrated")
    vocabulary = getattr(inner.get_input_embeddings(), "num_embeddings", None) if inner is not None else None
    options = {} if inner is None else {"use_cache": False}
    batches = [_checked(f"calibration batch {at}", each, vocabulary, options) for at, each in enumerate(calibration)]
    if (count := sum(int(batch.is_token.sum()) for batch in batches)) < FEWEST_TOKENS:
        raise ValueError(f"blockops.quantize: calibration holds {count} tokens, but must hold at least {FEWEST_TOKENS}")
    return [batch for batch in batches if batch.is_token.any()]


def _checked(name: str, batch: Any, vocabulary: int | None, options: dict[str, Any]) -> Batch:
    if isinstance(batch, Tensor):
        ids = _checked_ids(name, batch, vocabulary)
        return Batch((ids,), options, torch.ones(ids.shape, dtype=torch.bool, device="cpu"))
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"blockops.quantize: {name} is a {type(batch).__name__}, but must be a tensor of token ids or a dict of "
            "the model's keywords"
        )
    # The batches are run many times, and an iterator may refill the same tensors.
    kwargs = {key: each.clone() if isinstance(each, Tensor) else each for key, each in batch.items() if key != "labels"}
    if any(kwargs.get(key) is not None for key in ("cache", "past_key_values")):
        raise ValueError(f"blockops.quantize: {name} holds a cache, which each of its runs would add to")
    if kwargs.get("input_ids") is not None:
        kwargs["input_ids"] = _checked_ids(f"the input_ids of {name}", kwargs["input_ids"], vocabulary)
        shape = kwargs["input_ids"].shape
    elif isinstance(kwargs.get("inputs_embeds"), Tensor):
        shape = kwargs["inputs_embeds"].shape[:2]
    else:
        raise ValueError(f"blockops.quantize: {name} has neither input_ids nor inputs_embeds")
    for key in _PER_TOKEN:
        if isinstance(kwargs.get(key), Tensor) and kwargs[key].ndim == 1:
            kwargs[key] = kwargs[key][None]
    if (mask := kwargs.get("attention_mask")) is None:
        mask = torch.ones(shape, device="cpu")
    elif not isinstance(mask, Tensor) or mask.shape != shape:
        raise ValueError(f"blockops.quantize: the attention_mask of {name} must be a tensor of shape {list(shape)}")
    return Batch((), kwargs | options, mask.cpu() != 0)


def _checked_ids(name: str, ids: Any, vocabulary: int | None) -> Tensor:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64) or ids.ndim not in (1, 2):
        came = f"{ids.dtype} {list(ids.shape)}" if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
        raise TypeError(f"blockops.quantize: {name} is {came}, but must be a tensor of token ids, [batch, tokens]")
    if vocabulary is not None and len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(
            f"blockops.quantize: {name} holds the token {int(outside[0])}, but the model has {vocabulary} tokens"
        )
    return torch.atleast_2d(ids).clone()
