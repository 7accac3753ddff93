"""The model, and the forms of it that are timed. All but the quantized one share its weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases.inputs import DEVICE, HEAD_DIM, HIDDEN, MLP
from benchmarks.formats import NVFP4

TOKENS, VOCABULARY = 4096, 128256
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": 8,
    "num_attention_heads": HIDDEN // HEAD_DIM,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
}


class Form(NamedTuple):
    model: Any
    # Entered around each call.
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext
    # The relative error that it may have on that account. Unrelated results are 1.4 apart.
    quantization_error: float = 0.0


def build(layers: int | None = None) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = CONFIG | {"num_hidden_layers": layers} if layers else CONFIG
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.bfloat16)
    for weight in model.parameters():
        if weight.ndim == 1:
            torch.nn.init.normal_(weight, 1, 0.1)
    return model.eval()


def token_ids(count: int) -> Tensor:
    return torch.randint(VOCABULARY, (1, count), generator=torch.Generator().manual_seed(1)).to(DEVICE)


def in_fp32(model: Any) -> Any:
    exact = copy.deepcopy(model).float()
    # In fp32, attention saves every score for its backward pass.
    exact.gradient_checkpointing_enable()
    return exact


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def patched(model: Any) -> Form:
    import torch_blockops

    return Form(torch_blockops.patch(sharing_weights(model)))


def compiled(model: Any, backend: str, mode: str | None = None) -> Form:
    return Form(torch.compile(model, backend=backend, mode=mode, fullgraph=True, dynamic=False))


def quantized(model: Any) -> Form:
    import torch_blockops

    ours = sharing_weights(model)
    torch_blockops.quantize(ours, "fp8")
    return compiled(ours, "blockops")._replace(quantization_error=0.4)


def in_nvfp4(stock: Any) -> tuple[Any, int]:
    """Return a quantized twin and the GPU memory that its new layers take, and give `stock` their decoded weights."""
    import torch_blockops

    model = sharing_weights(stock)
    before = torch.cuda.memory_allocated()
    torch_blockops.quantize(model, "nvfp4")
    taken = torch.cuda.memory_allocated() - before
    for name, layer in model.named_modules():
        if isinstance(layer, torch_blockops.nn.NVFP4Linear):
            decoded = NVFP4().decode(layer.weight_packed, layer.weight_scale, 1 / layer.weight_global_scale)
            stock.get_submodule(name).weight.data.copy_(decoded)
    return model, taken


def liger(model: Any, **options: bool) -> Form:
    """Liger patches the whole process, so what it changes there holds only while its form runs."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    theirs, scopes = sharing_weights(model), (vars(modeling_llama), vars(F))
    before = [dict(scope) for scope in scopes]
    apply_liger_kernel_to_llama(model=theirs, **options)
    changes = []
    for scope, stock in zip(scopes, before, strict=True):
        changes.append({name: scope[name] for name in stock if scope[name] is not stock[name]})
        scope.update(stock)

    @contextmanager
    def setting() -> Iterator[None]:
        for scope, changed in zip(scopes, changes, strict=True):
            scope.update(changed)
        try:
            yield
        finally:
            for scope, changed, stock in zip(scopes, changes, before, strict=True):
                scope.update({name: stock[name] for name in changed})

    return Form(theirs, setting)
