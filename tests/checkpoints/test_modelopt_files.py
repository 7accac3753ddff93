"""Files that ModelOpt 0.49 wrote. They are stored, since it pins an older `transformers` and patches it on import.

Run as a program, with `nvidia-modelopt` installed and tests/support on the path, this writes them again.
"""

import copy
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from stored_models import decoded_parameters, with_parameters
from tiny_models import relative_error, transformers

import torch_blockops as ops

FOLDER = Path(__file__).with_name("modelopt")
# Each has a family and ModelOpt's recipe. In a mixed file, the MLP has the second recipe.
FILES = {
    "fp8": ("llama", "FP8_DEFAULT_CFG"),
    "fp8-by-channel": ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "mixed": ("llama", "FP8_DEFAULT_CFG", "NVFP4_DEFAULT_CFG"),
    "nvfp4-experts": ("qwen3_moe", "NVFP4_DEFAULT_CFG"),
    "nvfp4-stacked-experts": ("gpt_oss", "NVFP4_DEFAULT_CFG"),
    "fp8-stacked-experts": ("gpt_oss", "FP8_DEFAULT_CFG"),
}
IDS = torch.arange(16).view(2, 8)


@torch.no_grad()
def original(family):
    """Its weights do not rest on a generator, and their sizes differ, so that a misplaced scale shows."""
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    if family != "llama":
        sizes |= {"num_local_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for name, parameter in model.named_parameters():
        seed, steps = zlib.crc32(name.encode()) % 97, torch.arange(parameter.numel(), dtype=torch.float64)
        values = (steps**2 + seed).sin() * (1 + steps / len(steps)) * (50 + seed) / 1000
        parameter.copy_(values.view(parameter.shape) + ("norm" in name))
    return model.bfloat16().eval()


@pytest.mark.parametrize("name", FILES)
def test_a_file_holds_the_weights_that_were_quantized(name):
    family, *recipes = FILES[name]
    stock, model = original(family).float(), ops.load(FOLDER / name, dtype=torch.float32)
    values = decoded_parameters(model, stock)
    assert len(values) == (7 if family == "llama" else 6)
    for key, value in values.items():
        # These are a little above the rounding errors of E2M1 and of E4M3.
        most = 0.12 if "NVFP4" in recipes[-1 if ".mlp." in key else 0] else 0.03
        assert relative_error(value, stock.get_parameter(key)) < most, key
    error = relative_error(model(IDS).logits, with_parameters(stock, values)(IDS).logits)
    # FP8 layers round their inputs.
    assert error < (0.1 if "FP8" in recipes[0] else 1e-4)


def write(folder, family, recipe, *of_mlp):
    from modelopt.torch import export, quantization

    settings, model = copy.deepcopy(getattr(quantization, recipe)), original(family)
    for other in of_mlp:
        entries = [each for each in getattr(quantization, other)["quant_cfg"] if "cfg" in each]
        settings["quant_cfg"] += [each | {"quantizer_name": "*mlp" + each["quantizer_name"]} for each in entries]
    model.config.architectures = [type(model).__name__]
    quantization.quantize(model, settings, lambda model: model(IDS))
    shutil.rmtree(folder, ignore_errors=True)
    export.export_hf_checkpoint(model, export_dir=folder)
    (folder / "generation_config.json").unlink()


if __name__ == "__main__":
    for name, arguments in FILES.items():
        write(FOLDER / name, *arguments)
