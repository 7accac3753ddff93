"""Tiny checkpoints on disk, and decoders written from the formats' definitions."""

import copy
import json
from contextlib import contextmanager

import pytest
import torch
from tiny_models import VOCABULARY, tiny, transformers

from torch_blockops.cli.main import main
from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.nn.quantized_linear import QuantizedLinear

safetensors = pytest.importorskip("safetensors.torch")

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
UP = "model.layers.1.mlp.up_proj"


def decoded_nvfp4(data, scales, g):
    codes = torch.stack([data % 16, data // 16], -1).flatten(-2).long()
    return E2M1.to(data.device)[codes] * scales.double().repeat_interleave(16, -1) * g.double()


def decoded_layer(layer):
    """Of a layer in any format, or of one projection of all experts."""
    if hasattr(layer, "weight_global_scale"):
        return decoded_nvfp4(layer.weight_packed, layer.weight_scale, 1 / layer.weight_global_scale.double()[..., None])
    if hasattr(layer, "weight_packed"):
        factors = 2 ** (layer.weight_scale.double() - 127)
        return decoded_nvfp4(layer.weight_packed, factors.repeat_interleave(2, -1), factors.new_ones(()))
    (rows, columns), scales = layer.weight.shape[-2:], layer.weight_scale_inv.double()
    if scales.shape[-2:] != (rows, 1):
        scales = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
    return layer.weight.double() * scales


def decoded_parameters(model, original):
    """The values that the quantized model gives to parameters of the stock one, by their names there."""
    values = {f"{name}.weight": decoded_layer(model.get_submodule(name)) for name in names_of(model, QuantizedLinear)}
    for name in names_of(model, QuantizedExperts):
        parts = {key: decoded_layer(each) for key, each in model.get_submodule(name).named_children()}
        flags = vars(original.get_submodule(name))
        if "gate_proj" in parts:
            pair = torch.stack([parts.pop("gate_proj"), parts.pop("up_proj")], 1)
            parts["gate_up_proj"] = (pair if flags.get("is_concatenated", True) else pair.transpose(1, 2)).flatten(1, 2)
        values |= {
            f"{name}.{key}": each.mT if flags.get("is_transposed", True) else each for key, each in parts.items()
        }
    return values


def with_parameters(model, values):
    model = copy.deepcopy(model)
    for name, value in values.items():
        model.get_parameter(name).data.copy_(value)
    return model


def with_weights(model, weights):
    """A copy of a stock model, with these weights in the layers that they name."""
    return with_parameters(model, {f"{name}.weight": weight for name, weight in weights.items()})


def names_of(model, layer_class):
    return [name for name, module in model.named_modules() if isinstance(module, layer_class)]


def save_tiny(folder, family="llama", dtype=torch.float32, shard_size="1GB", **config):
    """Write a stock model, with a tokenizer whose words are `w2`, `w3` and so on."""
    import tokenizers

    tiny(family, dtype, **config).save_pretrained(folder, max_shard_size=shard_size)
    words = {"<unk>": 0, "<s>": 1} | {f"w{index}": index for index in range(2, VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(folder)
    return folder


def multimodal_gemma():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=tiny("gemma3").config.to_dict(),
        vision_config=vision | {"image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def stock(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def tensors_in(folder):
    files = [safetensors.load_file(path) for path in folder.glob("*.safetensors")]
    return {key: tensor.clone() for file in files for key, tensor in file.items()}


def same_bytes(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*(t.flatten().view(torch.uint8) for t in (a, b)))


@contextmanager
def edited_tensors(folder):
    tensors = tensors_in(folder)
    yield tensors
    safetensors.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@contextmanager
def edited_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def run_blockops(capsys, *arguments, status=0):
    """Return what the command prints: its report, or its one line of error."""
    capsys.readouterr()
    assert main([str(argument) for argument in arguments]) == status
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1) if status else error == ""
    return error if status else out
