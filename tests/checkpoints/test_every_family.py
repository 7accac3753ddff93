"""What we write of every family, we and `transformers` read as the same model, unless we refused or warned."""

import contextlib
import copy
import fnmatch
import json
import warnings

import pytest
import torch
from stored_models import decoded_layer, names_of, same_bytes, tensors_in, with_weights
from tiny_families import CAUSAL_FAMILIES, tiny_family
from tiny_models import relative_error, token_ids, transformers

import torch_blockops as ops
from torch_blockops.cli.main import main
from torch_blockops.nn import FP8Linear, NVFP4Linear

IDS = token_ids("cpu", 1, 8)
# These must build and be written, and only their sizes may earn a warning.
SAMPLE = ("bloom", "gemma3", "gemma4_text", "jamba", "llama4_text", "mamba", "mixtral", "qwen2_moe", "qwen3_5_text")
FAMILIES = [each if each in SAMPLE else pytest.param(each, marks=pytest.mark.full) for each in CAUSAL_FAMILIES]


def logits(model):
    # A few families draw random numbers even in eval mode.
    torch.manual_seed(0)
    return model(IDS, use_cache=False).logits


def decoded_for_stock(layer):
    if isinstance(layer, FP8Linear):
        return ops.dequantize_fp8(layer.weight, layer.weight_scale_inv, block="128x128", dtype=torch.float32)
    return decoded_layer(layer)


def read_by_transformers(model_class, folder, format=None):
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)} if format == "fp8" else {}
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = model_class.from_pretrained(folder, config=config, output_loading_info=True, **options)
    assert not report["missing_keys"]
    return model


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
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

    names = names_of(model, (FP8Linear, NVFP4Linear))
    if misread := [str(each.message) for each in caught if "from_pretrained" in str(each.message)]:
        named = misread[0].rpartition(": ")[2].partition(";")[0].split(", ")
        assert all(fnmatch.filter([*names, *saved], pattern) for pattern in named)
        assert family not in SAMPLE or (format == "fp8" and "multiples of 128" in misread[0])
        return
    pytest.importorskip("accelerate" if format == "fp8" else "compressed_tensors")
    theirs = read_by_transformers(type(built), tmp_path / "saved", format)
    weights = {name: decoded_for_stock(model.get_submodule(name)) for name in names}
    if format == "nvfp4":
        assert relative_error(expected, logits(with_weights(stock, weights))) < 1e-4
        # compressed-tensors decodes to bf16, on the first call, whatever the model's dtype.
        with contextlib.suppress(RuntimeError):
            logits(theirs)
        for name, weight in weights.items():
            torch.testing.assert_close(theirs.get_submodule(name).weight.double(), weight, rtol=2**-7, atol=0)
        theirs = torch.nn.Module.float(theirs)
        weights = {name: theirs.get_submodule(name).weight for name in names}
    # Their FP8 decoder leaves the activations alone, which ours does not.
    assert relative_error(logits(theirs), logits(with_weights(stock, weights))) < 1e-4
