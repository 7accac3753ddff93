"""`sample_tokens` over LLaMA-3's vocabulary, beside what `generate` runs. Drawing the noise is part of our time."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import inputs as make
from benchmarks.cases.case import Case, Tensors
from benchmarks.checks import WrongOutputError
from benchmarks.contender import Contender, ours
from benchmarks.timing import Function

_ROWS = 1, 16
_TEMPERATURE, _TOP_P = 0.6, 0.9  # LLaMA-3-8B-Instruct's
_ROUNDING = 1e-3


def _argmax(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


def _check_greedy(outputs: Tensors, inputs: Tensors) -> None:
    if not torch.equal(outputs[0], _argmax(*inputs)):
        raise WrongOutputError("a token is not the first of the largest")


def _nucleus(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """The logits of the last token that top-p surely keeps, and of the last that it may keep."""
    ranked = logits.double().sort(descending=True).values
    if top_k:
        ranked = ranked.masked_fill(ranked < ranked[:, top_k - 1, None], -torch.inf)
    shares = (ranked / _TEMPERATURE).softmax(-1)
    above = shares.cumsum(-1) - shares
    surely, possibly = ((above < _TOP_P + shift).sum(-1, keepdim=True) - 1 for shift in (-_ROUNDING, _ROUNDING))
    return ranked.gather(-1, surely), ranked.gather(-1, possibly)


def _sampled(variant: str, top_k: int) -> Case:
    def draw(op: Function, logits: Tensor) -> Tensors:
        noise = torch.empty_like(logits, dtype=torch.float32).exponential_()
        return op(logits, noise, temperature=_TEMPERATURE, top_k=top_k, top_p=_TOP_P), noise

    def draw_as_generate_does(warpers: Any, logits: Tensor) -> Tensor:
        scores = warpers.TemperatureLogitsWarper(_TEMPERATURE)(None, logits.float())
        if top_k:
            scores = warpers.TopKLogitsWarper(top_k)(None, scores)
        return torch.multinomial(warpers.TopPLogitsWarper(_TOP_P)(None, scores).softmax(-1), 1).squeeze(1)

    def check(outputs: Tensors, inputs: Tensors) -> None:
        """The peer keeps its noise to itself, so its token need only lie in the nucleus."""
        tokens, logits = outputs[0][:, None], inputs[0]
        surely, possibly = _nucleus(logits, top_k)
        if (logits.gather(-1, tokens) < possibly).any():
            raise WrongOutputError("a token is one that the filters drop")
        for noise in outputs[1:]:
            scores = logits.double() / _TEMPERATURE - noise.double().log()
            if (scores.where(logits > surely, -torch.inf) > scores.gather(-1, tokens) + _ROUNDING).any():
                raise WrongOutputError("a token is not the one that its noise draws")

    peer = Contender("transformers", draw_as_generate_does, "transformers.generation.logits_process:")
    return Case(make.logits, _argmax, [ours("sample_tokens", draw)], [peer], variant, _ROWS, is_fixed=True, check=check)


CASES = [
    Case(
        make.logits,
        _argmax,
        [ours("sample_tokens", lambda op, logits: op(logits))],
        [Contender("argmax", _argmax)],
        "greedy",
        _ROWS,
        is_fixed=True,
        check=_check_greedy,
    ),
    _sampled("top-p", top_k=0),
    _sampled("top-k-top-p", top_k=50),
]
