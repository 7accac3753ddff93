"""`nvfp4_linear` with the four weights of a LLaMA-3-8B layer."""

import pkgutil

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases import inputs as make
from benchmarks.cases.case import Case, Tensors
from benchmarks.contender import Contender, ours
from benchmarks.formats import NVFP4
from benchmarks.results import CUBLAS, LAYER_WEIGHTS, QUACK

_TOKENS = 1, 4, 8, 16, 32, 64, 128, 384, 512, 4096
# quack takes it as a number. It leaves room for eight standard deviations.
_GLOBAL_SCALE = 0.003
_FORMAT = NVFP4()


def _decoded(x: Tensor, *weight: Tensor) -> Tensors:
    return x, _FORMAT.decode(*weight)


def _for_quack(x: Tensor, data: Tensor, scales: Tensor, _: Tensor) -> Tensors:
    return x, *pkgutil.resolve_name("quack.gemm_w4:prepare_w4_weight")(data, scales, "nvfp4")


_PEERS = [
    Contender(CUBLAS, F.linear, arrange=_decoded),
    Contender(
        QUACK,
        lambda gemm, *inputs: gemm(*inputs, tensor_scale=_GLOBAL_SCALE, wformat="nvfp4"),
        "quack.gemm_w4:gemm_w4a16",
        arrange=_for_quack,
    ),
    Contender(
        "dequantize_nvfp4 and cuBLAS",
        lambda decode, x, *weight: F.linear(x, decode(*weight)),
        "torch_blockops:dequantize_nvfp4",
    ),
]


def _case(name: str) -> Case:
    def make_inputs(tokens: int) -> Tensors:
        heads = make.Q_HEADS + 2 * make.K_HEADS
        outputs = {"qkv": heads * make.HEAD_DIM, "gate-up": 2 * make.MLP}.get(name, make.HIDDEN)
        width, global_scale = make.MLP if name == "down" else make.HIDDEN, torch.tensor(_GLOBAL_SCALE).to(make.DEVICE)
        return make.normal(tokens, width), *_FORMAT.encode(make.normal(outputs, width), global_scale), global_scale

    op = ours("nvfp4_linear", lambda op, *inputs: op(*inputs))
    return Case(
        make_inputs,
        lambda *inputs: F.linear(*_decoded(*inputs)),
        [op],
        _PEERS,
        name,
        _TOKENS,
        is_fixed=True,
        lingering_share=make.NVFP4_SCALE_SHARE,
    )


CASES = list(map(_case, LAYER_WEIGHTS))
