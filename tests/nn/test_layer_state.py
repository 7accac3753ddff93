"""A quantized layer's state dict is all of its state, and no cast changes it."""

import copy

import pytest
import torch
from stored_models import safetensors, same_bytes
from tiny_models import tiny, token_ids

import torch_blockops as ops
from torch_blockops.nn import FP8Linear, MXFP4Linear, NVFP4Linear


def by_functional_call(model, state, ids, folder):
    return torch.func.functional_call(model, state, ids)


def by_copying(model, state, ids, folder):
    for key, tensor in model.state_dict().items():
        tensor.copy_(state[key])
    return model(ids)


def by_assigning(model, state, ids, folder):
    for key, tensor in state.items():
        owner, _, name = key.rpartition(".")
        getattr(model.get_submodule(owner), name).data = tensor
    return model(ids)


def by_accelerate(model, state, ids, folder):
    safetensors.save_file(state, path := folder / "model.safetensors", metadata={"format": "pt"})
    pytest.importorskip("accelerate").load_checkpoint_in_model(model, str(path), device_map={"": str(ids.device)})
    return model(ids)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
@pytest.mark.parametrize("run", [by_functional_call, by_copying, by_assigning, by_accelerate])
def test_another_models_state_gives_its_logits(run, format, device, tmp_path):
    model, other = (ops.quantize(tiny("llama", device=device, initializer_range=size), format) for size in (0.02, 0.07))
    ids = token_ids(device)
    model(ids)
    assert torch.equal(run(model, other.state_dict(), ids, tmp_path).logits, other(ids).logits)


@pytest.mark.parametrize("layer_class", [FP8Linear, MXFP4Linear, NVFP4Linear])
@pytest.mark.parametrize(
    "cast",
    [
        pytest.param(lambda layer: layer.type(torch.bfloat16), id="type"),
        pytest.param(lambda layer: layer.type(torch.float32).type(torch.bfloat16), id="type twice"),
        pytest.param(lambda layer: layer.type("torch.BFloat16Tensor"), id="type by name"),
        pytest.param(lambda layer: layer.double().to(torch.ones(1, dtype=torch.bfloat16)), id="to"),
    ],
)
def test_a_cast_changes_only_the_bias(cast, layer_class, device):
    layer = layer_class.from_linear(torch.nn.Linear(96, 5, device=device))
    result = cast(copy.deepcopy(layer)).to(device)
    assert result.bias.dtype is torch.bfloat16
    assert all(same_bytes(*pair) for pair in zip(result.buffers(), layer.buffers(), strict=True))
