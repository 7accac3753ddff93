"""Tiny random Hugging Face models, and the checks that the patch and the compiler backend share."""

import collections
import contextlib
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

transformers = pytest.importorskip("transformers")

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma3")
LAYERS = 2
VOCABULARY = 96

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.05,  # at the default, attention is nearly uniform and a wrong RoPE hardly shows
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "query_pre_attn_scalar": 32}


def tiny(family, dtype=torch.float32, device="cpu", **config_overrides):
    """A causal language model in eval mode, with the same weights at every call."""
    model_class = getattr(transformers, f"{family[0].upper()}{family[1:]}ForCausalLM")
    settings = _SIZES | (_GEMMA if family == "gemma3" else {}) | config_overrides
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = model_class(model_class.config_class(**copy.deepcopy(settings)))
        for name, parameter in model.named_parameters():
            # Norm weights of all ones, and biases of all zeros, would hide a dropped or swapped one.
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.25 if "norm" in name else 0.1)
    return model.to(device, dtype).eval()


def token_ids(device, batch=2, length=16):
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


@contextlib.contextmanager
def counted_ops():
    """Yield a `Counter`, by name, of the blockops ops that run eagerly within the block."""
    counts = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "blockops":
                counts[func.overloadpacket.__name__] += 1
            return func(*args, **(kwargs or {}))

    with Counting():
        yield counts


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def logits_and_gradients(run, model, ids):
    """The logits of `run`, and the gradients of all of `model`'s parameters as one vector."""
    model.zero_grad()
    logits = run(ids, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).double(), ids[:, 1:].flatten()).backward()
    return logits.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def assert_as_accurate_as_stock(family, device, convert):
    """`convert(bf16_model)` is no further from fp64 than the stock bf16 model is, within 10%."""
    stock, ids = tiny(family, torch.bfloat16, device), token_ids(device, batch=4, length=32)
    # Widening the bf16 model keeps its rounded weights and its rounded `inv_freq`.
    exact, ours = copy.deepcopy(stock).double(), copy.deepcopy(stock)
    runs = (exact, exact), (stock, stock), (convert(ours), ours)
    results = [logits_and_gradients(run, model, ids) for run, model in runs]
    for name, expected, theirs, actual in zip(("logits", "gradients"), *results, strict=True):
        error, stock_error = relative_error(actual, expected), relative_error(theirs, expected)
        assert error <= 1.1 * stock_error, f"{name} are {error:.3e} from fp64, and the stock model's {stock_error:.3e}"
