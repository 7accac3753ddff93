"""Our layers fit `transformers`' own loader and its tensor parallelism, through a quantizer with a name of its own.

These tests hold the design in docs/checkpoints.md to its word. Run as a program, this file is one rank of a shard.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from stored_models import names_of, save_tiny, stock
from tiny_models import LAYERS, relative_error, token_ids, transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import torch_blockops as ops
from torch_blockops.checkpoints.inventory import take_inventory
from torch_blockops.checkpoints.layouts import find_layouts
from torch_blockops.checkpoints.shards import Shards
from torch_blockops.checkpoints.source import Source
from torch_blockops.quantization.formats import FORMATS

METHOD = "blockops-test"
IDS = token_ids("cpu")


@register_quantization_config(METHOD)
class Settings(QuantizationConfigMixin):
    def __init__(self, folder, sharded, quant_method=METHOD):
        self.folder, self.sharded, self.quant_method = folder, sharded, quant_method


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self):
        return True

    def _process_model_before_weight_loading(self, model, **_):
        source = Source(self.quantization_config.folder)
        for name, (_, layout) in take_inventory(model, Shards(source), find_layouts(source)).layers.items():
            linear = model.get_submodule(name)
            layer = layout.format.layer(linear.in_features, linear.out_features, linear.bias is not None)
            if self.quantization_config.sharded:
                # Only parameters are split. The global scale stays a buffer, of which each rank has the whole.
                for key, matrix in [(key, each) for key, each in layer.named_buffers() if each.ndim == 2]:
                    setattr(layer, key, torch.nn.Parameter(matrix, requires_grad=False))
                layer._hf_quantized_needs_local_tp = True
            model.set_submodule(name, layer)


def from_pretrained(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config = {"quant_method": METHOD, "folder": str(folder), "sharded": bool(options)}
    return stock(folder, config=config, **options)


@pytest.fixture(scope="module", params=FORMATS)
def saved(request, tmp_path_factory):
    # Each rank's part of every matrix is whole FP8 blocks.
    sizes = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 2}
    model = stock(save_tiny(tmp_path_factory.mktemp("stock"), "qwen2", **sizes))
    folder = tmp_path_factory.mktemp(request.param)
    ops.quantize(model, request.param, skip="layers.0.mlp").save_pretrained(folder)
    return folder, FORMATS[request.param].layer


def test_from_pretrained_fills_our_layers(saved):
    folder, layer_class = saved
    model = from_pretrained(folder)
    assert len(names_of(model, layer_class)) == 7 * LAYERS - 3
    assert torch.equal(model(IDS).logits, ops.load(folder)(IDS).logits)


@pytest.mark.full
def test_two_processes_shard_them(saved, tmp_path):
    folder, _ = saved
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "WORLD_SIZE": "2",
    }
    command = sys.executable, __file__, folder, tmp_path
    ranks = [subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    whole = ops.load(folder)
    for rank in "01":
        logits, sizes = torch.load(tmp_path / f"{rank}.pt")
        # The order of a sum can move an FP8 activation's code. A misplaced shard has an error near 1.
        assert relative_error(logits, whole(IDS).logits) < (1e-5 if "weight_packed" in str(sizes) else 1e-2)
        matrices = {key: each.numel() for key, each in whole.named_buffers() if each.ndim == 2}
        assert {key: 2 * sizes[key] for key in matrices} == matrices


@torch.no_grad()
def run_rank(folder, out):
    from transformers.distributed import DistributedConfig

    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{out}/store", rank=rank, world_size=2)
    model = from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    sizes = {key: each.to_local().numel() for key, each in model.named_parameters() if hasattr(each, "to_local")}
    torch.save((model(IDS).logits, sizes), out / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(*map(Path, sys.argv[1:]))
