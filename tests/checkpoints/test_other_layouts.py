"""Other programs' files. compressed-tensors writes its own, and the rest are made here from their definitions."""

import pytest
import torch
from stored_models import E2M1, decoded_nvfp4, edited_json, edited_tensors, names_of, stock, with_parameters
from stored_models import decoded_parameters as values_in
from tiny_families import tiny_family
from tiny_models import relative_error, tiny, token_ids, transformers

import torch_blockops as ops
from torch_blockops.nn import FP8Linear
from torch_blockops.nn.experts import QuantizedExperts

IDS, E4M3 = token_ids("cpu"), torch.float8_e4m3fn


def describe(folder, **settings):
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] = settings


def assert_holds(folder, original, values, device="cpu"):
    """`load` gives the parameters these values, computes with them, and saves them again."""
    model, ids = ops.load(folder, device=device, dtype=torch.float32), IDS.to(device)
    held = {key: each.cpu() for key, each in values_in(model, original).items()}
    torch.testing.assert_close(held, {key: each.double() for key, each in values.items()}, rtol=1e-6, atol=0)
    error = relative_error(model(ids).logits.cpu(), with_parameters(original, values).float()(IDS).logits)
    # FP8 layers round their inputs.
    assert error < (0.1 if names_of(model, FP8Linear) else 1e-4)
    model.save_pretrained(folder / "again")
    assert torch.equal(ops.load(folder / "again", device=device)(ids).logits, model(ids).logits)


PRESETS = {name: {name: ["Linear"]} for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16")}
PRESETS["mixed"] = {"MXFP4A16": ["re:.*mlp.*proj"], "FP8_BLOCK": ["re:.*[qk]_proj"], "FP8_DYNAMIC": ["re:.*[vo]_proj"]}


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(preset, device, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    model, values = tiny("qwen2", num_key_value_heads=4).requires_grad_(False), {}
    apply_quantization_config(model, QuantizationConfig(config_groups=dict(PRESETS[preset]), ignore=["lm_head"]))
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            draw = torch.rand(layer.weight_scale.shape)
            is_mxfp4 = layer.quantization_scheme.weights.num_bits == 4
            layer.weight_scale.copy_(2 ** (-4 - draw.round()) if is_mxfp4 else (1 + draw) / 1024)
            rounded = fake_quantize(layer.weight, layer.weight_scale, None, layer.quantization_scheme.weights)
            values[f"{name}.weight"] = rounded
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.1)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_holds(tmp_path, tiny("qwen2", num_key_value_heads=4), values, device)


def as_fp8(weight, suffix="weight_scale"):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(E4M3)
    return {"weight": codes, suffix: scale, "input_scale": torch.ones(())}, codes.double() * scale


def as_ue8m0(weight, suffix, dtype):
    exponents = torch.randint(116, 119, [-(-size // 128) for size in weight.shape])
    factors = torch.kron(2.0 ** (exponents - 127), torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / factors).clamp(-448, 448).to(E4M3)
    return {"weight": codes, suffix: exponents.byte().view(dtype)}, codes.double() * factors


def random_nvfp4(*shape):
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    return data, torch.randint(0x60, 0x7F, (*shape[:-1], shape[-1] // 16)).byte().view(E4M3), (1 + torch.rand(())) / 2e4


def as_modelopt_nvfp4(weight):
    parts = random_nvfp4(*weight.shape)
    return dict(zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=True)), decoded_nvfp4(*parts)


_UE8M0 = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
_LAYERS = {"mlp": {"quant_algo": "NVFP4"}, "self_attn": {"quant_algo": "FP8"}}
DENSE = {
    "per tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, as_fp8),
    "per tensor, as transformers names it": ({"quant_method": "fp8"}, lambda w: as_fp8(w, "weight_scale_inv")),
    "ue8m0 bytes": (_UE8M0, lambda w: as_ue8m0(w, "weight_scale_inv", torch.uint8)),
    "ue8m0 as scale": (_UE8M0, lambda w: as_ue8m0(w, "scale", torch.float8_e8m0fnu)),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, as_fp8),
    "modelopt, mixed": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": _LAYERS},
        lambda w: as_modelopt_nvfp4(w) if 256 in w.shape else as_fp8(w),
    ),
}


@pytest.mark.parametrize("layout", DENSE)
def test_dense_layers(layout, device, tmp_path):
    (settings, encode), model, values = DENSE[layout], tiny("qwen2"), {}
    model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for name in names_of(model.model, torch.nn.Linear):
            parts, values[f"model.{name}.weight"] = encode(tensors[f"model.{name}.weight"])
            tensors |= {f"model.{name}.{suffix}": part for suffix, part in parts.items()}
    describe(tmp_path, **settings)
    assert_holds(tmp_path, model, values, device)


def test_modelopts_experts_apart(tmp_path):
    (model := tiny_family("mixtral")).save_pretrained(tmp_path)
    model.save_pretrained(decoded := tmp_path / "decoded")
    with edited_tensors(tmp_path) as tensors, edited_tensors(decoded) as floats:
        for key in [key for key in tensors if ".experts." in key]:
            parts, weight = as_modelopt_nvfp4(tensors[key])
            tensors |= {key.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
            floats[key] = weight.float()
    describe(tmp_path, quant_method="modelopt", quant_algo="NVFP4")
    assert_holds(tmp_path, model, {key: each for key, each in stock(decoded).state_dict().items() if "experts" in key})


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_modelopts_stacked_experts(family, tmp_path):
    (model := tiny_family(family)).save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        values = {}
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            data, scales, g = random_nvfp4(*tensors[key].mT.shape)
            values[key] = decoded_nvfp4(data, scales, g).mT
            tensors |= {key: data.mT.contiguous(), f"{key}_weight_scale": scales.mT.contiguous()}
            tensors |= {f"{key}_weight_scale_2": g, f"{key}_input_scale": torch.ones(())}
    describe(tmp_path, quant_method="modelopt", quant_algo="NVFP4")
    assert_holds(tmp_path, model, values)


def test_stacked_blockwise_fp8_experts(tmp_path):
    (model := tiny_family("gemma4_text")).save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        values = {}
        for key in [key for key in tensors if ".experts." in key]:
            parts, weights = zip(*(as_ue8m0(each, "scale", torch.float8_e8m0fnu) for each in tensors[key]), strict=True)
            values[key], tensors[key] = torch.stack(weights), torch.stack([each["weight"] for each in parts])
            tensors[f"{key}_scale_inv"] = torch.stack([each["scale"].float() for each in parts])
    for quantize in (None, "fp8"):
        with pytest.raises(ValueError, match=r"experts.* is (already )?quantized"):
            ops.load(tmp_path, quantize=quantize)
    describe(tmp_path, quant_method="fp8", weight_block_size=[128, 128])
    assert_holds(tmp_path, model, values)


def with_stacked_blocks(folder, model):
    """Save it with its experts in compressed-tensors' blockwise FP8, and return their values."""
    model.save_pretrained(folder)
    with edited_tensors(folder) as tensors:
        values = {}
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            count, rows, columns = tensors[key].shape
            scales = (1 + 3 * torch.rand(count, -(-rows // 128), -(-columns // 128))) / 1024
            factors = torch.kron(scales, torch.ones(1, 128, 128))[:, :rows, :columns]
            tensors |= {key: (tensors[key] / factors).to(E4M3), f"{key}_weight_scale": scales}
            values[key] = tensors[key].double() * factors
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}}
    describe(folder, quant_method="compressed-tensors", format="float-quantized", config_groups={"all": group})
    return values


@pytest.mark.filterwarnings("ignore:blockops")
@pytest.mark.parametrize("family", ["gemma4_text", "llama4_text"])
def test_two_blocks_are_not_taken_for_gate_and_up(family, tmp_path):
    config = tiny_family(family, hidden_size=256).config
    config.intermediate_size = config.moe_intermediate_size = 64
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert_holds(tmp_path, model, with_stacked_blocks(tmp_path, model))


def test_two_blocks_of_interleaved_rows_are_refused(tmp_path):
    with_stacked_blocks(tmp_path, tiny_family("gpt_oss", intermediate_size=128))
    with pytest.raises(ValueError, match="blocks that lie across gate and up"):
        ops.load(tmp_path)


@pytest.mark.filterwarnings("ignore:blockops")
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_fp8_scales_that_stay_stacked_under_the_models_names(family, tmp_path):
    """As transformers 5.27 saves the experts that it has quantized."""
    model, values, scales = tiny_family(family, hidden_size=256).requires_grad_(False), {}, {}
    for key, weight in model.named_parameters():
        if ".experts." in key:
            parts, weights = zip(*(as_ue8m0(each, "scale", torch.float8_e8m0fnu) for each in weight), strict=True)
            values[key] = torch.stack(weights)
            weight.copy_(torch.stack([each["weight"].float() for each in parts]))
            stored = key.replace(".mlp.", ".block_sparse_moe.")
            scales[f"{stored}_scale_inv"] = torch.stack([each["scale"].float() for each in parts])
    model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors |= {key: each.to(E4M3) for key, each in tensors.items() if ".experts." in key or "put_linear" in key}
        tensors |= scales
    describe(tmp_path, quant_method="fp8", weight_block_size=[128, 128])
    assert_holds(tmp_path, model, values)


def test_more_experts_than_the_configuration_has_are_refused(tmp_path):
    ops.quantize(tiny_family("mixtral"), "mxfp4").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"experts\.3\.w2, but its config.json describes only 3 experts"):
        ops.load(tmp_path, num_local_experts=3)


@pytest.fixture
def gpt_oss(tmp_path):
    (model := tiny_family("gpt_oss")).save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        values = {}
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            count, width, outputs = tensors.pop(key).shape
            codes = torch.randint(16, (count, outputs, width // 32, 32))
            exponents = torch.randint(119, 123, codes.shape[:-1])
            values[key] = (E2M1[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT
            tensors |= {
                f"{key}_blocks": (codes[..., 0::2] + 16 * codes[..., 1::2]).byte(),
                f"{key}_scales": exponents.byte(),
            }
    describe(tmp_path, quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    return model, values


def test_gpt_oss(gpt_oss, device, tmp_path):
    assert_holds(tmp_path, *gpt_oss, device)
    # It is saved again as it came.
    theirs = stock(tmp_path / "again", quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert all(torch.equal(theirs.get_parameter(key).double(), each) for key, each in gpt_oss[1].items())


@pytest.mark.usefixtures("gpt_oss")
@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("scales", None, "has no tensor"),
        ("scales", lambda each: torch.full_like(each, 255), "holds NaN"),
        ("blocks", lambda each: each[1:].clone(), "for 4 experts"),
        ("blocks", lambda each: each[:, :, 1:].clone(), "but must have"),
    ],
)
def test_damaged_experts_are_refused(suffix, change, message, tmp_path):
    with edited_tensors(tmp_path) as tensors:
        tensor = tensors.pop(key := f"model.layers.1.mlp.experts.down_proj_{suffix}")
        tensors |= {key: change(tensor)} if change else {}
    with pytest.raises(ValueError, match=message) as error:
        ops.load(tmp_path)
    assert key in str(error.value)


def test_one_missing_quantized_expert_is_refused(tmp_path):
    model = ops.quantize(tiny_family("mixtral"), "mxfp4")
    model.save_pretrained(tmp_path)
    assert len(names_of(ops.load(tmp_path), QuantizedExperts)) == 2
    with edited_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if "layers.1.block_sparse_moe.experts.2.w3" in key]:
            del tensors[key]
    with pytest.raises(ValueError, match=r"no quantized model\.layers\.1\.block_sparse_moe\.experts\.2\.w3"):
        ops.load(tmp_path)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"type": "int"}, "type 'int'"), ({"strategy": "group"}, "strategy 'group'"), ({"symmetric": False}, "symmetric")],
)
def test_other_schemes_are_refused_from_the_configuration(weights, message, tmp_path):
    tiny("llama").config.save_pretrained(tmp_path)
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"} | weights}
    describe(tmp_path, quant_method="compressed-tensors", format="float-quantized", config_groups={"mine": group})
    with pytest.raises(ValueError, match=f"mine with .*{message}"):
        ops.load(tmp_path)
