"""What we write of every family, we and `transformers` read as the same model, unless we refused or warned."""

import contextlib
import copy
import fnmatch
import json
import warnings

import pytest
import torch
from stored_models import decoded_parameters, names_of, same_bytes, tensors_in, with_parameters
from tiny_families import CAUSAL_FAMILIES, tiny_family
from tiny_models import relative_error, token_ids, transformers

import torch_blockops as ops
from torch_blockops.cli.main import main
from torch_blockops.nn.experts import QuantizedExperts
from torch_blockops.nn.quantized_linear import QuantizedLinear

IDS = token_ids("cpu", 1, 8)
# These must build and be written, and only their sizes or their experts may earn a warning.
SAMPLE = ("bloom", "gemma3", "gemma4_text", "jamba", "llama4_text", "mamba", "mixtral", "qwen2_moe", "qwen3_5_text")
FAMILIES = [each if each in SAMPLE else pytest.param(each, marks=pytest.mark.full) for each in CAUSAL_FAMILIES]


def logits(model):
    # A few families draw random numbers even in eval mode.
    torch.manual_seed(0)
    return model(IDS, use_cache=False).logits


def read_by_transformers(model_class, folder, format=None):
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)} if format == "fp8" else {}
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = model_class.from_pretrained(folder, config=config, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


@pytest.mark.parametrize("format", ["nvfp4", "fp8", pytest.param("mxfp4", marks=pytest.mark.full)])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_what_we_write_is_read_as_the_same_model(family, format, tmp_path):
    if (built := tiny_family(family)) is None:
        assert family not in SAMPLE
        pytest.skip("no tiny configuration")
    built.save_pretrained(tmp_path / "built")
    # A family may change a weight as it loads, so the source is a model that has been loaded once.
    stock = read_by_transformers(type(built), tmp_path / "built")
    stock.save_pretrained(tmp_path / "stock")
    command = ["quantize", str(tmp_path / "stock"), str(tmp_path / "command"), "--format", format, "--device", "cpu"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = ops.quantize(copy.deepcopy(stock), format)
        except ValueError as error:
            assert family not in SAMPLE and "has no torch.nn.Linear" in str(error) and main(command) == 1
            return
        model.save_pretrained(tmp_path / "saved")
    assert main(command) == 0
    saved, converted = tensors_in(tmp_path / "saved"), tensors_in(tmp_path / "command")
    assert saved.keys() == converted.keys() and all(same_bytes(saved[key], converted[key]) for key in saved)
    configs = [json.loads((tmp_path / each / "config.json").read_text()) for each in ("saved", "command")]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]
    expected = logits(model)
    assert expected.isfinite().all() and torch.equal(logits(ops.load(tmp_path / "saved")), expected)

    values = decoded_parameters(model, stock)
    if format != "fp8":
        assert relative_error(expected, logits(with_parameters(stock, values))) < 1e-4
    if misread := [str(each.message) for each in caught if "from_pretrained" in str(each.message)]:
        names = names_of(model, (QuantizedLinear, QuantizedExperts))
        named = misread[0].rpartition(": ")[2].partition(";")[0].split(", ")
        assert all(fnmatch.filter([*names, *saved], pattern) for pattern in named)
        assert family not in SAMPLE or "multiples of 128" in misread[0] or all("experts" in each for each in named)
        return
    pytest.importorskip("accelerate" if format == "fp8" else "compressed_tensors")
    theirs = read_by_transformers(type(built), tmp_path / "saved", format)
    if format != "fp8":
        # compressed-tensors decodes to bf16, on the first call, whatever the model's dtype.
        with contextlib.suppress(RuntimeError):
            logits(theirs)
        theirs = torch.nn.Module.float(theirs)
        held = stacked_parameters(theirs)
        for name, value in values.items():
            torch.testing.assert_close(held[name].double(), value, rtol=2**-7, atol=0)
        values = {name: held[name] for name in values}
    # Their FP8 decoder leaves the activations alone, which ours does not.
    assert relative_error(logits(theirs), logits(with_parameters(stock, values))) < 1e-4


def stacked_parameters(model):
    """`from_pretrained` holds Llama 4's quantized experts as a list of MLPs."""
    held = dict(model.named_parameters(remove_duplicate=False))
    for name, experts in model.named_modules():
        if type(experts).__name__ == "SequentialLlama4TextExperts":
            for key, parts in {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.items():
                matrices = [torch.cat([getattr(each, part).weight for part in parts]).T for each in experts]
                held[f"{name}.{key}"] = torch.stack(matrices)
    return held
