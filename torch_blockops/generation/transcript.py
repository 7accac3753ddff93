"""The tokens so far, on the host, where the stopping criteria and the streamer see them while the GPU runs ahead."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import stopping_criteria as stock

# These follow their input to the host. Any other may hold tensors of its own, or draw random numbers.
_ON_HOST = stock.MaxLengthCriteria, stock.MaxTimeCriteria, stock.EosTokenCriteria, stock.StopStringCriteria


class Transcript:
    def __init__(self, prompt: Tensor, criteria: Any, padding: Tensor | None, streamer: Any) -> None:
        self._criteria, self._streamer, self._device = criteria, streamer, prompt.device
        self._ids, self._length = prompt.to("cpu", torch.int64, copy=True), prompt.shape[1]
        self._finished = torch.zeros(prompt.shape[0], dtype=torch.bool, device="cpu")
        self.has_custom_criteria = any(type(each) not in _ON_HOST for each in criteria)
        # As in the stock loop, a finished sequence is padded only if there is an EOS token.
        pads = padding is not None and any(hasattr(each, "eos_token_id") for each in criteria)
        self.padding = padding.cpu() if padding is not None and pads else None
        self.count = 0

    @property
    def last(self) -> Tensor:
        return self._ids[:, self._length - 1 : self._length]

    def sequences(self) -> Tensor:
        return self._ids[:, : self._length].contiguous().to(self._device)

    def append(self, tokens: Tensor) -> bool:
        """Add `[B]` tokens, and return whether every sequence has finished."""
        if self.padding is not None:
            tokens = self.padding.where(self._finished, tokens)
        if self._length == self._ids.shape[1]:
            self._ids = torch.cat((self._ids, self._ids.new_empty(len(tokens), self._length + 256)), 1)
        self._ids[:, self._length] = tokens
        self._length, self.count = self._length + 1, self.count + 1
        so_far = self.sequences() if self.has_custom_criteria else self._ids[:, : self._length]
        self._finished |= self._criteria(so_far, None).cpu()
        if self._streamer is not None:
            self._streamer.put(tokens)
        return bool(self._finished.all())
