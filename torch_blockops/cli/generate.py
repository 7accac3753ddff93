"""`blockops generate`: streams a model's answer to standard output, and reports its speed on standard error."""

import argparse
import math
import sys
import time
from typing import Any

import torch
from torch import Tensor

from torch_blockops.checkpoints.files import first_line
from torch_blockops.checkpoints.load import load
from torch_blockops.checkpoints.source import Source
from torch_blockops.generation import refusal
from torch_blockops.models.patch import patch

# The prefill gives one token, an eager step the next, and the captured step the third.
_WARM_UP_TOKENS = 3
# Far below this, the stock loop's scores overflow.
_LEAST_TEMPERATURE = 1e-6


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    summary = "stream a model's answer to a prompt, and print its tokens a second"
    parser = subparsers.add_parser("generate", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help="a folder, or the name of a model on the Hugging Face Hub")
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="goes through the chat template, if any")
    parser.add_argument("--max-new-tokens", metavar="N", type=_count, default=512, help="default: 512")
    parser.add_argument("--temperature", metavar="T", type=_temperature, help="0 is greedy (default: the model's own)")
    parser.add_argument("--seed", metavar="N", type=_seed, help="repeats a sampled answer")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="default: that of MODEL")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2^64 - 1")
    return int(text)


def _temperature(text: str) -> float:
    try:
        if float(text) == 0 or _LEAST_TEMPERATURE <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is neither 0 nor a finite number of at least {_LEAST_TEMPERATURE}")


class _TimedStreamer:
    def __init__(self, tokenizer: Any) -> None:
        from transformers import TextStreamer

        self._text = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        # Of the prompt, and then of each token.
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        # Assisted decoding gives several tokens at once.
        self.times += [time.perf_counter()] * (tokens.numel() if self.times else 1)
        self._text.put(tokens)

    def end(self) -> None:
        self._text.end()

    def summary(self) -> str:
        start, first, *rest = self.times
        if not rest or rest[-1] == first:
            return f"{len(rest) + 1} token{'s' * bool(rest)}, after {first - start:.2f} s."
        speed = len(rest) / (rest[-1] - first)
        return f"{len(rest) + 1} tokens: the first after {first - start:.2f} s, then {speed:.1f} tokens a second."


def run(arguments: argparse.Namespace) -> None:
    device = arguments.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = _tokenizer(arguments.model)
    inputs = _encode(tokenizer, arguments.prompt)
    model = load(arguments.model, device=device, dtype=arguments.dtype and getattr(torch, arguments.dtype))
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{arguments.model} holds a {type(model).__name__}, which is not a causal language model")
    most_tokens = _fit(model, inputs["input_ids"], arguments.max_new_tokens)
    try:
        patch(model)
    except ValueError:
        print(f"Note: patch does not know {type(model).__name__}, so it runs as it is.", file=sys.stderr)

    options = {**inputs.to(device), "max_new_tokens": most_tokens, "tokenizer": tokenizer}
    for name in ("num_beams", "num_return_sequences"):
        if (getattr(model.generation_config, name) or 1) > 1:
            print(f"Note: the model's {name} is set to 1, since one answer is streamed.", file=sys.stderr)
            options[name] = 1
    if arguments.temperature is not None:
        options |= {"do_sample": arguments.temperature > 0, "temperature": arguments.temperature or 1.0}
    if device.type == "cuda":
        _warm_up(model, options)
    if arguments.seed is None:
        torch.seed()
    else:
        torch.manual_seed(arguments.seed)
    model.generate(**options, streamer=(streamer := _TimedStreamer(tokenizer)))
    # The command hides the log.
    for message in refusal.reported():
        print(f"Note: {message}", file=sys.stderr)
    print(streamer.summary(), file=sys.stderr)


def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    source = Source(name)
    source.fetch_companions()
    try:
        tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    # The Rust library raises plain `Exception`.
    except Exception as error:
        raise ValueError(f"{name} has no tokenizer that can be read: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer that can be read: its vocabulary is missing")
    return tokenizer


def _encode(tokenizer: Any, prompt: str) -> Any:
    # Python turns an argument's undecodable bytes into surrogates.
    if any("\ud800" <= each <= "\udfff" for each in prompt):
        raise ValueError(f"the prompt is not {sys.getfilesystemencoding()} text")
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        try:
            inputs = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        # A template is a program, and may raise anything.
        except Exception as error:
            raise ValueError(f"the chat template failed: {first_line(error)}") from error
    else:
        inputs = tokenizer(prompt, return_token_type_ids=False, return_tensors="pt")
    if inputs["input_ids"].numel() == 0:
        raise ValueError("the prompt has no tokens")
    return inputs


def _fit(model: Any, ids: Tensor, wanted: int) -> int:
    """How many new tokens to ask for. On a GPU, an index beyond an embedding is a device-side assertion."""
    known, largest = model.get_input_embeddings().weight.shape[0], int(ids.max())
    if largest >= known:
        raise ValueError(f"the tokenizer gives token {largest}, but the model has only {known} tokens")
    config, length = model.config.get_text_config(), ids.shape[1]
    positions = getattr(config, "max_position_embeddings", None)
    # Rotary positions have no hard limit.
    if positions is None or getattr(config, "rope_parameters", None) or not 0 < positions < length + wanted:
        return wanted
    if length >= positions:
        raise ValueError(f"the prompt has {length} tokens, which leaves none of the model's {positions} positions")
    print(f"Note: the model's {positions} positions leave room for {positions - length} new tokens.", file=sys.stderr)
    return positions - length


def _warm_up(model: Any, options: dict[str, Any]) -> None:
    """Compile and capture, which the speed should not count. A smaller `max_new_tokens` would get another graph."""
    from transformers import StoppingCriteriaList

    def is_warm(ids: Tensor, scores: Any) -> Tensor:
        return torch.full((1,), ids.shape[1] >= options["input_ids"].shape[1] + _WARM_UP_TOKENS, device=ids.device)

    model.generate(**options, stopping_criteria=StoppingCriteriaList([is_warm]))
