"""Tensor and expert parallelism, in two processes on gloo. Run as a program, this file is one of those."""

import contextlib
import dataclasses
import functools
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import pytest
import torch
from stored_models import edited_json, edited_tensors, save_tiny, stock
from tiny_families import tiny_family
from tiny_models import relative_error, tiny, token_ids
from transformers.distributed import DistributedConfig

import torch_blockops as ops
from examples import sharded
from torch_blockops.checkpoints.part import Part
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.quantization.formats import CHANNEL_FP8, FORMATS

pytestmark = pytest.mark.xdist_group("sharded_load")

IDS = token_ids("cpu")
# Each process's part of every matrix is whole FP8 blocks.
SIZES = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 2}
TENSOR = {"tp_size": 2}
HAS_EP_SIZE = "ep_size" in {field.name for field in dataclasses.fields(DistributedConfig)}
EXPERT = TENSOR | ({"ep_size": 2} if HAS_EP_SIZE else {"enable_expert_parallel": True})
# Each has its folder, the keywords of `load`, and the split.
CASES = {
    "nvfp4": ("nvfp4", {}, TENSOR),
    "mxfp4": ("mxfp4", {}, TENSOR),
    "fp8": ("fp8", {}, TENSOR),
    "channel": ("channel", {}, TENSOR),
    "while reading": ("plain", {"quantize": "nvfp4"}, TENSOR),
    "gathered": ("phi3", {}, TENSOR),
    "experts": ("qwen3_moe", {}, EXPERT),
    "stacked experts": ("gpt_oss", {}, EXPERT),
    "experts while reading": ("plain_moe", {"quantize": "mxfp4"}, EXPERT),
}


def save_models(root):
    # Biases in q, k and v are split, and those of o and down are added once.
    plain = save_tiny(root / "plain", attention_bias=True, mlp_bias=True, tie_word_embeddings=True, **SIZES)
    for format in FORMATS:
        head = format if format == "nvfp4" else None
        ops.quantize(stock(plain), format, skip="layers.0.mlp.up_proj", head=head).save_pretrained(root / format)
    with edited_tensors(save_tiny(root / "channel")) as tensors:
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            tensors[f"{key}_scale"] = tensors[key].abs().amax(1, keepdim=True) / 400
            tensors[key] = (tensors[key] / tensors[f"{key}_scale"]).to(torch.float8_e4m3fn)
    with edited_json(root / "channel" / "config.json") as config:
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    ops.quantize(tiny("llama"), "fp8").save_pretrained(root / "narrow")
    ops.quantize(tiny("phi3"), "nvfp4").save_pretrained(root / "phi3")
    (mixture := tiny_family("qwen3_moe")).save_pretrained(root / "plain_moe")
    ops.quantize(mixture, "nvfp4").save_pretrained(root / "qwen3_moe")
    ops.quantize(tiny_family("gpt_oss"), "mxfp4", skip="self_attn").save_pretrained(root / "gpt_oss")


def results(model):
    ids = IDS.to(model.device)
    embeddings = torch.randn(*IDS.shape, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    logits = model(inputs_embeds=embeddings.requires_grad_().to(model.device)).logits
    with torch.no_grad():
        return {
            "device": logits.device.type,
            "logits": model(ids).logits.cpu(),
            "gradient": torch.autograd.grad(logits, embeddings, logits.cos())[0],
            "tokens": model.generate(ids[:1], max_new_tokens=4, do_sample=False).cpu(),
            "patched": ops.patch(model)(ids).logits.cpu(),
            "patched tokens": model.generate(ids[:1], max_new_tokens=4, do_sample=False).cpu(),
            "codes": sum(each.nbytes for each in model.buffers() if each.itemsize == 1),
        }


def refusal(call):
    with pytest.raises(ValueError) as caught:
        call()
    return str(caught.value)


def communicate_through_the_cpu() -> torch.library.Library:
    """DTensor's all-gather makes gloo read GPU memory from the host, which crashes. NCCL wants a GPU a process."""
    collectives, all_reduce = torch.ops._c10d_functional, torch.distributed.all_reduce

    def staged(op: Any, x: torch.Tensor, *args: Any) -> torch.Tensor:
        return collectives.wait_tensor(op(x.cpu(), *args)).to(x.device)

    def staged_all_reduce(x: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        all_reduce(on_cpu := x.detach().cpu(), *args, **kwargs)
        x.data.copy_(on_cpu)

    # Unlike a dispatch mode, kernels leave our ops on their usual path.
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name in ("all_gather_into_tensor", "all_reduce", "all_to_all_single", "reduce_scatter_tensor"):
        library.impl(name, functools.partial(staged, getattr(collectives, name)), "CUDA")
    torch.distributed.all_reduce = staged_all_reduce
    return library


def run_rank(root):
    import peft

    sys.stdin.read()  # It closes once the models are saved.
    rank, found, read = int(os.environ["RANK"]), {}, Shards.read
    torch.distributed.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=2)

    def load(folder, options, split):
        return ops.load(root / folder, distributed_config=DistributedConfig(**split), **options)

    for name, case in CASES.items():
        print(name, flush=True)
        found[name] = results(load(*case))
    mesh = torch.distributed.init_device_mesh(found["nvfp4"]["device"], (2,), mesh_dim_names=("tp",))
    found["given mesh"] = results(load("nvfp4", {"device_mesh": mesh, "disable_mmap": True}, TENSOR))
    Shards.read = lambda self, key, *index: found["read"].setdefault(key, read(self, key, *index))
    found["read"] = {}
    model = load(*CASES["mxfp4"])
    found["refusals"] = [
        refusal(lambda: model.save_pretrained(root / "saved")),
        refusal(lambda: peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))),
    ]
    Shards.read = read
    with pytest.raises(TypeError, match="split across processes"):
        ops.linear_cross_entropy(torch.zeros(1, 256), load(*CASES["nvfp4"]).lm_head, IDS[0, :1])
    by_width = {f"model.layers.*.mlp.experts.{name}": "rowwise" for name in ("gate_up_proj", "down_proj")}
    found["refusals"] += [
        refusal(lambda: load("narrow", {}, TENSOR)),
        refusal(lambda: load("qwen3_moe", {}, TENSOR | {"tp_plan": by_width})),
    ]
    torch.save(found, root / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def ending_of(log: Path) -> str:
    """A traceback ends with the innermost frames, but `faulthandler` begins with them."""
    output, fault, stacks = log.read_text(errors="replace").partition("Fatal Python error")
    return f"{log}:\n{output[-1500:]}{fault}{stacks[:1500]}"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """On a GPU, both processes share the first."""
    return request.param


@pytest.fixture(scope="module")
def ranks(device, tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "LOCAL_RANK": "0",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command, processes = (sys.executable, "-X", "faulthandler", __file__, root), []
    try:
        for rank in "01":
            with (root / f"{rank}.log").open("w") as log:
                streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
                processes.append(subprocess.Popen(command, env=environment | {"RANK": rank}, **streams))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            save_models(root)
        for process in processes:
            process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            all(process.wait(400) == 0 for process in processes)
    finally:
        for process in processes:
            process.send_signal(signal.SIGABRT)  # One that still runs prints where it is.
    if any(codes := [process.wait() for process in processes]):
        logs = (ending_of(root / f"{rank}.log") for rank in "01")
        pytest.fail("\n".join((*logs, f"The ranks ended with {codes}.")), pytrace=False)
    return root, [torch.load(root / f"{rank}.pt") for rank in "01"]


@pytest.mark.full
@pytest.mark.parametrize("name", CASES)
def test_two_processes_compute_what_one_does(name, ranks, device):
    (folder, options, _), (root, found) = CASES[name], ranks
    whole = results(ops.load(root / folder, device=device, **options))
    for part in (each[name] for each in found):
        assert part["device"] == device
        # The order of a sum can move an FP8 activation's code, and by channel the split moves their blocks too.
        # A misplaced part has an error near 1.
        limit = {"fp8": 1e-2, "channel": 1e-1}.get(name, 1e-5)
        for key in ("logits", "patched", "gradient"):
            assert relative_error(part[key], whole[key]) < limit, key
        if limit == 1e-5:
            assert all(torch.equal(part[key], whole["tokens"]) for key in ("tokens", "patched tokens"))
        # Older releases leave the attention whole when they split the experts.
        assert 2 * part["codes"] == whole["codes"] or (not HAS_EP_SIZE and part["codes"] < whole["codes"])


@pytest.mark.full
def test_a_given_mesh_splits_as_the_default_one_does(ranks):
    for each in ranks[1]:
        assert torch.equal(each["given mesh"]["logits"], each["nvfp4"]["logits"])
        assert each["given mesh"]["codes"] == each["nvfp4"]["codes"]


@pytest.mark.full
def test_each_process_reads_its_part_of_a_plain_weight(ranks):
    root, found = ranks
    key = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(torch.cat([each["read"][key] for each in found]), stock(root / "plain").get_parameter(key))


@pytest.mark.full
def test_what_a_split_model_cannot_do_is_named(ranks):
    root, found = ranks
    saving, adapting, cutting, by_width = found[0]["refusals"]
    assert found[0]["refusals"] == found[1]["refusals"] and not (root / "saved").exists()
    assert "holds only a part" in saving and "takes no adapter" in adapting
    assert "q_proj cannot be split 2 ways, since its 128 outputs" in cutting
    assert "mlp.experts is quantized and can be split only into whole experts" in by_width


@pytest.mark.full
def test_the_example_writes_what_one_process_would(tmp_path):
    model = ops.load(save_tiny(tmp_path), quantize="nvfp4")
    tokens = model.generate(torch.tensor([[1, 7, 9]]), max_new_tokens=24, do_sample=False)[0].tolist()
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = sys.executable, *torchrun, sharded.__file__, tmp_path, "--prompt=w7 w9"
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines()[-1].split() == [f"w{token}" if token else "<unk>" for token in tokens if token != 1]


@pytest.mark.parametrize("format", [*FORMATS.values(), CHANNEL_FP8], ids=lambda format: format.name)
@pytest.mark.parametrize(("dim", "shape"), [(0, (383, 96)), (0, (256, 160)), (1, (130, 384))])
def test_the_parts_of_a_layer_decode_to_the_chunks_of_its_weight(format, dim, shape):
    count, layer = -(-shape[dim] // 128), format.layer(shape[1], shape[0], False)
    for buffer in layer.buffers():
        values = torch.randint(100, 126, buffer.shape, dtype=torch.uint8)
        buffer.copy_(values.view(buffer.dtype) if buffer.itemsize == 1 else values)
    state = layer.state_dict()
    for index, expected in enumerate(layer._decoded_weight(torch.float32).chunk(count, dim)):
        vars(layer)["_buffers"] = dict(state)
        (part := Part(dim, index, count)).check("layer", format, shape)
        part.cut(layer, format)
        assert torch.equal(layer._decoded_weight(torch.float32), expected)


@pytest.mark.parametrize(
    ("format", "dim", "shape", "count"),
    [("fp8", 0, (384, 128), 2), ("nvfp4", 1, (8, 48), 2), ("mxfp4", 1, (8, 96), 2), ("nvfp4", 0, (5, 16), 4)],
)
def test_a_split_that_cuts_a_block_or_leaves_a_process_nothing_is_refused(format, dim, shape, count):
    for index in range(count):
        with pytest.raises(ValueError, match=f"layer cannot be split {count} ways"):
            Part(dim, index, count).check("layer", FORMATS[format], shape)


if __name__ == "__main__":
    kernels = communicate_through_the_cpu()  # They are registered for as long as this lives.
    run_rank(Path(sys.argv[1]))
