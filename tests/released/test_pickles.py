"""Models pickled by release 0.1.0 with transformers 5.27. They stand for what users hold: never make them again."""

import pickle
import types
from pathlib import Path

import pytest
import torch
from stored_models import names_of, safetensors, same_bytes
from tiny_models import counted_ops, relative_error, transformers

import torch_blockops as ops
from torch_blockops.nn import FP8Linear, NVFP4Linear

PICKLES = Path(__file__).parent / "pickles"
KINDS = ["patched", "fp8", "nvfp4"]
LAYER_CLASSES = {"fp8": FP8Linear, "nvfp4": NVFP4Linear}


def fresh(kind):
    """The pickled model's architecture with other weights, made by today's code."""
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=144 if kind == "fp8" else 32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        attention_bias=True,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    return ops.patch(model) if kind == "patched" else ops.quantize(model, kind)


def stored_state(kind):
    return torch.load(PICKLES / f"{kind}-state.pt", weights_only=True)


@torch.no_grad()
def assert_released_outputs(model, kind):
    expected = safetensors.load_file(PICKLES / f"{kind}-outputs.safetensors")
    with counted_ops() as counts:
        outputs = model(expected["ids"], labels=expected["ids"])
    assert counts["swiglu" if kind == "patched" else f"{kind}_linear"] == (1 if kind == "patched" else 7)
    assert relative_error(outputs.logits, expected["logits"]) < 1e-5
    assert relative_error(outputs.loss, expected["loss"]) < 1e-5


class Foreign(torch.nn.Module):
    """Stands for a class or a function of `transformers`, whose internals differ from release to release."""

    def __init__(self, *arguments):
        super().__init__()

    def __setstate__(self, state):
        # A class with slots has a pair.
        super().__setstate__(state[0] if isinstance(state, tuple) else state)


class OnlyOurs(pickle.Unpickler):
    def find_class(self, module, name):
        return Foreign if module.split(".")[0] in ("transformers", "kernels") else super().find_class(module, name)


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_model_opens(kind, tmp_path):
    if not transformers.__version__.startswith("5.27."):
        pytest.skip("transformers does not open the pickles of its other releases")
    pytest.importorskip("kernels")
    model = torch.load(PICKLES / f"{kind}.pt", weights_only=False)
    assert_released_outputs(model, kind)
    model.save_pretrained(tmp_path)
    loaded = ops.load(tmp_path)
    assert_released_outputs(ops.patch(loaded) if kind == "patched" else loaded, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_our_part_of_a_pickle_works_with_any_transformers(kind):
    reader = types.SimpleNamespace(__name__="pickle", Unpickler=OnlyOurs)
    old, model = torch.load(PICKLES / f"{kind}.pt", weights_only=False, pickle_module=reader), fresh(kind)
    state, expected = old.state_dict(), stored_state(kind)
    assert list(state) == list(expected) and all(map(same_bytes, state.values(), expected.values()))
    for name, module in list(model.named_modules()):
        theirs = old.get_submodule(name)
        if isinstance(module, tuple(LAYER_CLASSES.values())):
            model.set_submodule(name, theirs)
        elif not isinstance(theirs, Foreign):
            module.__class__ = type(theirs)
        module._parameters.update(theirs._parameters)
    if kind == "patched":
        model.loss_function = old._loss_function
    assert_released_outputs(model, kind)
    for name in names_of(model, NVFP4Linear):
        assert len(list(model.get_submodule(name).buffers())) == 3


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_state_dict_loads(kind, assign):
    (model := fresh(kind)).load_state_dict(stored_state(kind), assign=assign)
    assert_released_outputs(model, kind)
