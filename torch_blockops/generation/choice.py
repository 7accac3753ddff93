"""From logits to tokens: reads `generate`'s logits processors, and applies them in shapes that a graph can hold."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from torch_blockops.functional.sampling import sample_tokens
from torch_blockops.generation.noise import Noise
from torch_blockops.generation.refusal import RefusedError
from torch_blockops.generation.workspace import Workspace
from torch_blockops.models.originals import is_library_code

# In the order that `Chooser` applies them.
_PROCESSORS = (
    stock.RepetitionPenaltyLogitsProcessor,
    stock.MinLengthLogitsProcessor,
    stock.MinNewTokensLengthLogitsProcessor,
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.MinPLogitsWarper,
)


@dataclass(frozen=True)
class Choice:
    samples: bool
    penalty: float = 1.0
    # How many of the prompt's first tokens the penalty overlooks: one number, or one for each sequence.
    overlooked: tuple[int, ...] = (0,)
    # These tokens cannot be chosen while the sequence is shorter than `min_length`.
    banned: tuple[int, ...] = ()
    min_length: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def in_graph(self) -> "Choice":
        """Less what is applied before or between the steps."""
        return replace(self, overlooked=(0,), min_length=0)


def read_processors(processors: Any, samples: bool, prompt: Tensor) -> Choice:
    choice, remaining = Choice(samples), _PROCESSORS
    for processor in processors:
        kind = type(processor)
        if kind not in remaining or not is_library_code(kind.__call__) or not _has_default_options(processor):
            raise RefusedError(f"the logits go through a {kind.__name__}")
        remaining = remaining[remaining.index(kind) + 1 :]
        choice = replace(choice, **_settings(processor, choice))
    if len(choice.overlooked) not in (1, len(prompt)) or max(choice.overlooked) > prompt.shape[1]:
        raise RefusedError("prompt_ignore_length does not fit the prompt")
    return choice


def _has_default_options(processor: Any) -> bool:
    defaults = {"filter_value": -torch.inf, "min_tokens_to_keep": 1}
    is_finite = getattr(processor, "temperature", 1.0) < torch.inf
    return is_finite and all(getattr(processor, name, default) == default for name, default in defaults.items())


def _settings(processor: Any, so_far: Choice) -> dict[str, Any]:
    if type(processor) is stock.RepetitionPenaltyLogitsProcessor:
        lengths = processor.prompt_ignore_length
        overlooked = lengths.tolist() if isinstance(lengths, Tensor) else [lengths or 0]
        return {"penalty": processor.penalty, "overlooked": tuple(overlooked)}
    if not hasattr(processor, "eos_token_id"):
        names = "temperature", "top_k", "top_p", "min_p"
        return {name: getattr(processor, name) for name in names if hasattr(processor, name)}
    banned = tuple(processor.eos_token_id.flatten().tolist())
    if so_far.banned not in ((), banned):
        raise RefusedError("two minimum lengths have different EOS tokens")
    if type(processor) is stock.MinLengthLogitsProcessor:
        length = processor.min_length
    else:
        length = processor.prompt_length_to_skip + processor.min_new_tokens
    return {"banned": banned, "min_length": max(length, so_far.min_length)}


class Chooser:
    """For each token, call `prepare` and then `choose`. Only the second belongs in a graph."""

    def __init__(self, choice: Choice, prompt: Tensor, vocabulary: int, workspace: Workspace) -> None:
        self._choice, self._length, batch = choice, prompt.shape[1], prompt.shape[0]
        self.tokens = workspace.tensor("tokens", (batch, 1), torch.int64)
        self.noise = Noise(workspace.tensor("noise", (batch, vocabulary), torch.float32)) if choice.samples else None
        self._seen = self._banned = None
        if choice.penalty != 1:
            # The last column takes the overlooked tokens, and any that the embedding has and the head does not.
            ids = prompt.to(workspace.device, torch.int64).clamp(max=vocabulary)
            for row, count in zip(ids, itertools.cycle(choice.overlooked)):
                row[:count].fill_(vocabulary)
            seen = workspace.tensor("seen", (batch, vocabulary + 1), torch.bool).zero_()
            self._seen = seen.scatter_(1, ids, True)[:, :-1]
        if choice.banned:
            self._banned = workspace.tensor("banned", (vocabulary,), torch.bool).zero_()
            for token in choice.banned:
                if 0 <= token < vocabulary and self._length < choice.min_length:
                    self._banned[token : token + 1].fill_(True)

    def prepare(self) -> None:
        if self._banned is not None and self._length == self._choice.min_length:
            self._banned.zero_()
        if self.noise is not None:
            self.noise.draw()
        self._length += 1

    def choose(self, logits: Tensor) -> None:
        """Set `tokens` from `[B, V]` logits, which it may overwrite."""
        choice = self._choice
        if self._seen is not None:
            logits = logits.float()
            logits = torch.where(logits < 0, logits * choice.penalty, logits / choice.penalty).where(self._seen, logits)
        if self._banned is not None:
            logits.masked_fill_(self._banned, -torch.inf)
        chosen = sample_tokens(
            logits,
            None if self.noise is None else self.noise.values,
            temperature=choice.temperature,
            top_k=choice.top_k,
            top_p=choice.top_p,
            min_p=choice.min_p,
        )
        self.tokens.copy_(chosen[:, None])
        if self._seen is not None:
            self._seen.scatter_(1, self.tokens, True)
