"""Models that show a wrong position or mask, and calls of `generate` that prove which loop they took."""

import contextlib
import copy
import inspect
import threading

import pytest
import torch
from tiny_models import VOCABULARY, tiny, token_ids, transformers

from torch_blockops import patch
from torch_blockops.generation import entry, program, refusal
from torch_blockops.generation.step import Step

WINDOWS = {
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "gemma3": {"final_logit_softcapping": 3.0, "tie_word_embeddings": False},
}
_steps = threading.local()


@pytest.fixture(autouse=True)
def loop_everywhere(monkeypatch):
    take = Step.take

    def counting(self):
        _steps.count = steps_taken() + 1
        take(self)

    monkeypatch.setattr(Step, "take", counting)
    monkeypatch.setattr(entry, "EVERYWHERE", True)
    monkeypatch.setattr(refusal, "_REPORTED", set())


def steps_taken():
    return getattr(_steps, "count", 0)


@torch.no_grad()
def peaked(family="llama", device="cpu", dtype=torch.float32, **overrides):
    model = tiny(family, dtype, device, **WINDOWS.get(family, {}) | overrides)
    for name, parameter in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            parameter *= 3
    return model


def pair(family="llama", device="cpu", **overrides):
    """A patched model and the stock one."""
    stock = peaked(family, device, **overrides)
    return patch(copy.deepcopy(stock)), stock


def prompt(device="cpu", batch=1, length=12):
    """Each sequence has three more tokens of left padding than the one before."""
    ids = token_ids(device, batch, length)
    for row in range(batch):
        ids[row, : 3 * row] = 0
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@contextlib.contextmanager
def on_our_loop():
    before, reported = steps_taken(), set(refusal._REPORTED)
    yield
    assert reported == refusal._REPORTED, refusal._REPORTED - reported
    assert steps_taken() > before, "the stock loop ran"


def fast(model, **options):
    with on_our_loop():
        return model.generate(**options)


def assert_same_tokens(ours, stock, seed=0, **options):
    torch.manual_seed(seed)
    expected = stock.generate(**options)
    torch.manual_seed(seed)
    actual = fast(ours, **options)
    assert (actual.dtype, actual.device, actual.tolist()) == (expected.dtype, expected.device, expected.tolist())
    assert actual.is_contiguous()
    return actual


def last_program(model):
    """The traced step of the last call. A graph is captured anew for each."""
    return list(program._KEPT[model].values())[-1].program


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def as_cache(cache, model):
    """The keyword's name depends on the release of `transformers`."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


class Recorder:
    """A streamer. It calls `on_token` with the number of new tokens so far."""

    def __init__(self, on_token=lambda count: None):
        self.pieces, self.ends, self._on_token = [], 0, on_token

    def put(self, tokens):
        assert tokens.device.type == "cpu"
        self.pieces.append(tokens.tolist())
        self._on_token(len(self.pieces) - 1)

    def end(self):
        self.ends += 1


def letter_tokenizer():
    """One character to each id of the tiny models' vocabulary."""
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {"<pad>": 0, "<s>": 1} | {chr(31 + index): index for index in range(2, VOCABULARY)}
    letters = Tokenizer(models.BPE(vocabulary, [], unk_token="<s>"))
    letters.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters,
        pad_token="<pad>",
        bos_token="<s>",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
