"""The keywords that `load` shares with `from_pretrained`, and quantizing while reading."""

import json
import logging
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from stored_models import (
    UP,
    edited_json,
    edited_tensors,
    multimodal_gemma,
    names_of,
    run_blockops,
    same_bytes,
    save_tiny,
    stock,
)
from tiny_families import tiny_family
from tiny_models import LAYERS, token_ids, transformers

import torch_blockops as ops
from torch_blockops.checkpoints.placement import is_one_gpu
from torch_blockops.nn.experts import QuantizedExperts

IDS = token_ids("cpu")
REMOTE_CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM

os.environ["BLOCKOPS_TEST_CODE_RAN"] = "1"


class DoublingConfig(LlamaConfig):
    model_type = "doubling"


class DoublingModel(LlamaForCausalLM):
    config_class = DoublingConfig

    def forward(self, input_ids, **keywords):
        output = super().forward(input_ids, **keywords)
        output.logits = 2 * output.logits
        return output
"""


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("plain"), "qwen2", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def packed(plain, tmp_path_factory):
    ops.quantize(stock(plain), "nvfp4").save_pretrained(folder := tmp_path_factory.mktemp("packed"))
    return folder


def assert_same_state(model, expected):
    ours, theirs = model.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys() and all(same_bytes(ours[key].cpu(), theirs[key].cpu()) for key in ours)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("qwen2", format) for format in ("nvfp4", "mxfp4", "fp8")),
        ("mixtral", "nvfp4"),
        pytest.param("gpt_oss", "mxfp4", marks=pytest.mark.full),
        pytest.param("llama4_text", "nvfp4", marks=pytest.mark.full),
        pytest.param("jamba", "fp8", marks=pytest.mark.full),
    ],
)
def test_quantizing_while_reading_gives_the_model_that_the_command_does(family, format, device, tmp_path, capsys):
    tiny_family(family).save_pretrained(source := tmp_path / "source", max_shard_size="200KB")
    run_blockops(capsys, "quantize", source, tmp_path / "out", "--format", format, "--device", "cpu")
    model, expected = ops.load(source, quantize=format, device=device), ops.load(tmp_path / "out", device=device)
    assert_same_state(model, expected)
    assert torch.equal(*(each(IDS.to(device), use_cache=False).logits for each in (model, expected)))
    assert bool(names_of(model, QuantizedExperts)) == (family != "qwen2")
    model.save_pretrained(tmp_path / "again")
    assert_same_state(ops.load(tmp_path / "again"), expected)


def test_quantizing_while_reading_holds_one_weight_at_a_time(plain, monkeypatch, caplog):
    from torch.multiprocessing.reductions import StorageWeakRef

    from torch_blockops.checkpoints.shards import Shards

    read, weights, most = Shards.read, [], []

    def watched(self, key, *index):
        tensor = read(self, key, *index)
        if key.endswith("proj.weight"):
            weights.append(StorageWeakRef(tensor.untyped_storage()))
            most.append(sum(not each.expired() for each in weights))
        return tensor

    monkeypatch.setattr(Shards, "read", watched)
    with caplog.at_level(logging.INFO, "torch_blockops.quantization"):
        ops.load(plain, quantize="nvfp4")
    # The second is a sibling, which is read for their shared scale.
    assert len(most) >= 7 * LAYERS and max(most) == 2
    assert "of the weights' bytes" in caplog.text


def test_quantizing_while_reading_names_what_is_wrong(plain, packed, tmp_path):
    with pytest.raises(ValueError, match="quantize is 'int4', but must be 'fp8' or"):
        ops.load(plain, quantize="int4")
    with pytest.raises(ValueError, match="is already quantized"):
        ops.load(packed, quantize="nvfp4")
    with edited_tensors(shutil.copytree(plain, tmp_path / "bad")) as tensors:
        tensors[f"{UP}.weight"][3, 5] = torch.inf
    with pytest.raises(ValueError, match=f"{UP}.weight in .* holds NaN or infinity"):
        ops.load(tmp_path / "bad", quantize="nvfp4")
    with pytest.warns(UserWarning, match="not a multiple of 32: model.layers.0.mlp.down_proj"):
        model = ops.load(save_tiny(tmp_path / "odd", intermediate_size=48), quantize="mxfp4")
    assert len(names_of(model, ops.nn.MXFP4Linear)) == 6 * LAYERS


@pytest.mark.parametrize("keyword", ["device", "device_map"])
def test_the_model_does_not_depend_on_its_files(keyword, packed, device, tmp_path):
    model = ops.load(folder := shutil.copytree(packed, tmp_path / "copy"), **{keyword: device})
    with (path := folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same_state(model.cpu(), ops.load(packed))


def test_tensors_skip_the_host_only_if_none_can_stay_there():
    assert all(map(is_one_gpu, ["cuda", "cuda:1", 0, torch.device("cuda"), {"": 0}, {"model": 1, "lm_head": 1}]))
    others = ["auto", "cpu", torch.device("cpu"), {}, {"": "disk"}, {"model": 0, "lm_head": "cpu"}, {"a": 0, "b": 1}]
    assert not any(map(is_one_gpu, others))


@pytest.fixture
def as_on_one_gpu(monkeypatch):
    """A CPU then takes a GPU's path too, and keeps the tensors that lie in the files."""
    monkeypatch.setattr(sys.modules[ops.load.__module__], "is_one_gpu", lambda _: True)


def test_quantizing_while_reading_keeps_no_tensor_in_the_files(plain, as_on_one_gpu, tmp_path):
    model = ops.load(folder := shutil.copytree(plain, tmp_path / "copy"), quantize="nvfp4")
    with (path := folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same_state(model, ops.quantize(stock(plain), "nvfp4"))


def test_a_nan_is_named_as_in_the_file_though_transformers_joins_its_tensor(device, as_on_one_gpu, tmp_path):
    tiny_family("mixtral").save_pretrained(tmp_path)
    key = "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    with edited_tensors(tmp_path) as tensors:
        tensors[key][3, 5] = torch.nan
    with pytest.raises(ValueError, match=f"{key} in .* holds NaN"):
        ops.load(tmp_path, device=device)


@pytest.mark.parametrize("device_map", ["auto", "cpu", {"": "cpu"}, torch.device("cpu")], ids=str)
def test_a_device_map_of_one_device_adds_no_hooks(device_map, packed):
    model = ops.load(packed, device_map=device_map)
    assert_same_state(model, ops.load(packed))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(("family", "format"), [("qwen2", "nvfp4"), ("qwen2", "fp8"), ("gpt_oss", "mxfp4")])
def test_offloaded_layers_give_the_same_tokens(family, format, device, tmp_path):
    ops.quantize(tiny_family(family), format).save_pretrained(folder := tmp_path / "model")
    whole, ids = ops.load(folder, device=device), IDS.to(device)
    places = {name: device for name, _ in whole.model.named_children() if name != "layers"}
    places |= {f"layers.{index}": "cpu" if index else "disk" for index in range(len(whole.model.layers))}
    device_map = {"lm_head": device} | {f"model.{name}": place for name, place in places.items()}
    model = ops.load(folder, device_map=device_map, offload_folder=tmp_path / "offload")
    assert all(buffer.is_meta for buffer in model.model.layers[0].buffers())
    assert torch.equal(model(ids).logits, whole(ids).logits)
    expected = whole.generate(ids, max_new_tokens=4, do_sample=False)
    assert torch.equal(ops.patch(model).generate(ids, max_new_tokens=4, do_sample=False), expected)
    model.save_pretrained(tmp_path / "again")
    assert_same_state(ops.load(tmp_path / "again"), whole)


def test_two_models_can_share_an_offload_folder(plain, packed, tmp_path):
    ops.quantize(stock(plain), "nvfp4", scale_rule="max").save_pretrained(other := tmp_path / "other")
    models = {each: ops.load(each, device_map={"": "disk"}, offload_folder=tmp_path) for each in (other, packed)}
    assert all(torch.equal(model(IDS).logits, ops.load(folder)(IDS).logits) for folder, model in models.items())
    peft = pytest.importorskip("peft")
    with pytest.raises(ValueError, match="layers are offloaded"):
        peft.get_peft_model(models[packed], peft.LoraConfig(target_modules=["q_proj"]))


def test_an_offloaded_model_outlives_a_change_of_directory(packed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ops.load(packed, device_map={"": "disk"}, offload_folder="offload")
    monkeypatch.chdir(packed)
    assert torch.equal(model(IDS).logits, ops.load(packed)(IDS).logits)


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
@pytest.mark.full
def test_an_automatic_map_counts_quantized_sizes(quantize, tmp_path):
    folder = save_tiny(tmp_path / "plain", num_hidden_layers=8)
    (whole := ops.quantize(stock(folder), "nvfp4")).save_pretrained(tmp_path / "packed")
    size = sum(each.nbytes for each in whole.state_dict().values())

    def offloaded(memory):
        options = {"max_memory": {"cpu": memory}, "offload_folder": tmp_path / "offload", "quantize": quantize}
        model = ops.load(folder if quantize else tmp_path / "packed", device_map="auto", **options)
        assert torch.equal(model(IDS).logits, whole(IDS).logits)
        return sum(each.nbytes for each in model.state_dict().values() if each.is_meta)

    assert offloaded(int(1.3 * size)) == 0 and size // 2 < offloaded(size // 2) < size


def test_settings_and_implementations_reach_the_model(packed):
    settings = transformers.GenerationConfig(max_new_tokens=3)
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "generation_config": settings}
    model = ops.load(packed, torch_dtype="bfloat16", use_safetensors=True, low_cpu_mem_usage=True, **options)
    assert model.dtype is torch.bfloat16 and model.model.norm.variance_epsilon == 0.5
    assert len(model(IDS, output_attentions=True).attentions) == LAYERS
    assert model.generate(IDS).shape[1] == IDS.shape[1] + 3
    config = transformers.AutoConfig.from_pretrained(packed, rms_norm_eps=0.25)
    model = ops.load(packed, config=config, dtype="auto")
    assert model.dtype is torch.float32 and model.model.norm.variance_epsilon == 0.25
    assert hasattr(config, "quantization_config")


def test_the_callers_choice_of_attention_is_kept(packed):
    config = transformers.AutoConfig.from_pretrained(packed, attn_implementation="eager")
    assert len(ops.load(packed, config=config)(IDS, output_attentions=True).attentions) == LAYERS
    assert len(ops.load(packed, output_attentions=True)(IDS).attentions) == LAYERS


def test_eager_attention_is_kept_however_it_is_asked_for(tmp_path):
    expected = stock(save_tiny(tmp_path), attn_implementation="eager")(IDS, output_attentions=True).attentions
    models = [ops.load(tmp_path, _attn_implementation="eager")]
    with edited_json(tmp_path / "config.json") as config:
        config["attn_implementation"] = "eager"
    for model in (*models, ops.load(tmp_path)):
        assert torch.equal(torch.stack(model(IDS, output_attentions=True).attentions), torch.stack(expected))


def test_blocks_are_left_out_silently_only_if_the_caller_asks(tmp_path):
    folder = save_tiny(tmp_path / "plain")
    ops.load(folder, quantize="nvfp4").save_pretrained(tmp_path / "packed")
    expected = ops.quantize(stock(folder, num_hidden_layers=1), "nvfp4")
    assert_same_state(ops.load(tmp_path / "packed", num_hidden_layers=1), expected)
    assert_same_state(ops.load(folder, quantize="nvfp4", num_hidden_layers=1), expected)
    with edited_json(folder / "config.json") as config:
        config["num_hidden_layers"] = 1
    with pytest.raises(ValueError, match="describes only 1 of those"):
        ops.load(folder, quantize="nvfp4")
    with pytest.warns(UserWarning, match="describes only 1 of those"):
        ops.load(folder)


def test_a_nested_setting_may_leave_blocks_out(tmp_path):
    multimodal_gemma().save_pretrained(plain := tmp_path / "plain")
    ops.load(plain, quantize="nvfp4").save_pretrained(tmp_path / "packed")
    shorter = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    expected = ops.quantize(stock(plain, text_config=shorter), "nvfp4")
    assert_same_state(ops.load(tmp_path / "packed", text_config=shorter), expected)
    assert_same_state(ops.load(plain, quantize="nvfp4", text_config=shorter), expected)


def test_the_base_model_can_be_taken_from_a_language_models_files(plain, packed, tmp_path):
    expected = ops.quantize(transformers.AutoModel.from_pretrained(plain), "nvfp4")
    assert_same_state(ops.load(plain, quantize="nvfp4", architectures=["Qwen2Model"]), expected)
    assert_same_state(model := ops.load(packed, architectures=["Qwen2Model"]), expected)
    model.save_pretrained(tmp_path)
    assert_same_state(ops.load(tmp_path), expected)


def test_a_scaling_of_a_layers_input_is_not_dropped_silently(tmp_path):
    with edited_tensors(save_tiny(tmp_path)) as tensors:
        tensors[f"{UP}.pre_quant_scale"] = torch.rand(128)
    with pytest.raises(ValueError, match="pre_quant_scale, which is no part"):
        ops.load(tmp_path, quantize="nvfp4")


def test_a_subfolder_and_a_variant(packed, tmp_path):
    ops.load(packed).save_pretrained(tmp_path / "four" / "bits", variant="small", max_shard_size="100KB")
    assert_same_state(ops.load(tmp_path, subfolder="four/bits", variant="small"), ops.load(packed))
    with pytest.raises(OSError, match=r"neither model\.large\.safetensors nor model\.safetensors\.index\.large\.json"):
        ops.load(tmp_path, subfolder="four/bits", variant="large")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"devcie": "cpu"}, TypeError, "devcie is no keyword of load"),
        ({"use_kernels": True}, TypeError, "use_kernels is no keyword of load, since it runs no kernels"),
        ({"gguf_file": "a.gguf"}, TypeError, "gguf_file is no keyword of load, since it reads only safetensors"),
        ({"adapter_kwargs": {"revision": "a"}}, TypeError, "since it applies no adapter"),
        ({"key_mapping": {"k_proj": "v_proj"}}, ValueError, "key_mapping gives both .*k_proj.bias in .* and .*v_proj"),
        ({"device_mesh": "a mesh"}, ValueError, "give distributed_config too"),
        ({"dtype": "int8"}, TypeError, "dtype is torch.int8"),
        ({"dtype": {"": "float16"}}, TypeError, "dtype is .*, but must be"),
        ({"generation_config": {"max_length": 3}}, TypeError, "generation_config is a dict"),
        ({"config": "folder"}, TypeError, "config is a str"),
        ({"weights_only": False}, ValueError, "it unpickles nothing"),
        ({"quantization_config": {}}, ValueError, "quantization_config cannot be"),
        ({"device": "cpu", "device_map": "auto"}, ValueError, "device and device_map both place"),
        ({"device_map": "auto", "tp_plan": "auto"}, ValueError, "device_map and tp_plan both place"),
        ({"device_map": {"": "disk"}}, ValueError, "no offload_folder"),
        ({"device_map": {"model.layers.0": "cpu"}}, ValueError, "no device for the whole of model.layers.1"),
        ({"distributed_config": {"fsdp_size": 2}}, ValueError, "fsdp_size must be 1"),
        ({"intermediate_size": 128}, ValueError, "has shape"),
    ],
    ids=str,
)
def test_what_load_cannot_do_is_named(options, error, message, packed):
    with pytest.raises(error, match=message):
        ops.load(packed, **options)


def test_keywords_that_ask_for_nothing_are_taken(packed):
    model = ops.load(packed, output_loading_info=False, use_kernels=False, key_mapping=None, adapter_kwargs={})
    assert model.config.to_dict() == ops.load(packed).config.to_dict()
    assert_same_state(ops.load(packed, offload_state_dict=True, _fast_init=False), model)


@pytest.mark.parametrize("options", [{}, {"use_kernels": False}], ids=str)
def test_no_kernels_come_from_the_hub(options, packed, monkeypatch):
    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, uses, *__: asked.append(uses))
    ops.load(packed, **options)
    assert not any(asked)


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_key_mapping_renames_codes_and_plain_tensors_alike(family, tmp_path):
    mapping = {r"^_orig_mod\.": "", r"blocks\.(\d+)\.": r"layers.\1."}
    (model := tiny_family(family)).save_pretrained(tmp_path / "plain")
    ops.quantize(model, "mxfp4").save_pretrained(tmp_path / "packed")
    for name in ("plain", "packed"):
        with edited_tensors(tmp_path / name) as tensors:
            for key in list(tensors):
                tensors[f"_orig_mod.{key.replace('layers', 'blocks')}"] = tensors.pop(key)
    expected = ops.quantize(stock(tmp_path / "plain", key_mapping=mapping), "mxfp4")
    assert_same_state(ops.load(tmp_path / "plain", quantize="mxfp4", key_mapping=mapping), expected)
    assert_same_state(model := ops.load(tmp_path / "packed", key_mapping=mapping), expected)
    model.save_pretrained(tmp_path / "again")
    assert_same_state(ops.load(tmp_path / "again"), expected)


@pytest.mark.parametrize("options", [{}, {"num_hidden_layers": 1}], ids=str)
def test_the_loading_info_is_that_of_from_pretrained(options, tmp_path):
    with edited_tensors(save_tiny(tmp_path)) as tensors:
        tensors["v_head.weight"] = torch.ones(1)
    expected, theirs = stock(tmp_path, output_loading_info=True, **options)
    model, ours = ops.load(tmp_path, quantize="nvfp4", output_loading_info=True, **options)
    assert ours == theirs and "v_head.weight" in ours["unexpected_keys"]
    assert_same_state(model, ops.quantize(expected, "nvfp4"))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's maps and counters")
def test_without_maps_no_file_is_mapped_and_no_stack_is_read_again(tmp_path, monkeypatch):
    from torch_blockops.checkpoints.shards import Shards

    tiny_family("gpt_oss", num_local_experts=16).save_pretrained(tmp_path)
    mapped, seen = Shards.mapped, []

    def watched(self, key):
        tensor = mapped(self, key)
        seen.append(str(tmp_path) in Path("/proc/self/maps").read_text())
        return tensor

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    expected = ops.load(tmp_path, quantize="mxfp4")
    before = bytes_read()
    assert_same_state(ops.load(tmp_path, quantize="mxfp4", disable_mmap=True), expected)
    assert bytes_read() - before < 2 * (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(Shards, "mapped", watched)
    for disable_mmap in (True, False):
        seen.clear()
        ops.load(tmp_path, quantize="mxfp4", disable_mmap=disable_mmap)
        assert set(seen) == {not disable_mmap}


def test_an_unreadable_tensor_names_its_own_file_among_those_that_are_open(tmp_path):
    from safetensors.torch import load_file, save_file

    ops.quantize(tiny_family("llama"), "fp8").save_pretrained(tmp_path)
    rest, key = load_file(whole := tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj.weight_scale_inv"
    first = {name: rest.pop(name) for name in list(rest) if ".layers.0." in name}
    first[key] = torch.zeros_like(rest.pop(key), dtype=torch.uint8).repeat(1, 3)
    files = {"first.safetensors": first, "second.safetensors": rest}
    for name, tensors in files.items():
        save_file(tensors, tmp_path / name)
    whole.unlink()
    index = {"weight_map": {each: name for name, tensors in files.items() for each in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    # The header allows this dtype, but torch has none like it.
    data = (path := tmp_path / "first.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[key] |= {"dtype": "F6_E2M3", "shape": [first[key].numel() // 3 * 4]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with pytest.raises(ValueError, match=r"first\.safetensors .*F6_E2M3"):
        ops.load(tmp_path)


def test_remote_code_runs_only_if_asked_to(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("BLOCKOPS_TEST_CODE_RAN", "0")
    folder = save_tiny(tmp_path / "remote")
    expected = 2 * ops.quantize(stock(folder), "nvfp4")(IDS).logits
    (folder / "doubling.py").write_text(REMOTE_CODE)
    with edited_json(folder / "config.json") as config:
        classes = {"AutoConfig": "doubling.DoublingConfig", "AutoModelForCausalLM": "doubling.DoublingModel"}
        config |= {"model_type": "doubling", "architectures": ["DoublingModel"], "auto_map": classes}
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        ops.load(folder, quantize="nvfp4")
    assert os.environ["BLOCKOPS_TEST_CODE_RAN"] == "0"
    model = ops.load(folder, quantize="nvfp4", trust_remote_code=True)
    assert torch.equal(model(IDS).logits, expected)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(ops.load(tmp_path / "again", trust_remote_code=True)(IDS).logits, expected)


def test_the_files_are_not_opened_for_each_quantized_tensor(packed, monkeypatch):
    import safetensors

    safe_open, paths = safetensors.safe_open, []
    monkeypatch.setattr(safetensors, "safe_open", lambda path, *a, **k: paths.append(path) or safe_open(path, *a, **k))
    assert len(names_of(ops.load(packed), ops.nn.NVFP4Linear)) == 7 * LAYERS
    assert 0 < len(paths) < 3 * 7 * LAYERS
