"""Quantized models with adapters, their decoded twins, and short runs of `Trainer`."""

import pytest
import torch
from stored_models import names_of, with_weights
from tiny_models import tiny, token_ids, transformers

import torch_blockops as ops
from torch_blockops.nn.quantized_linear import QuantizedLinear

IDS = token_ids("cpu")


def lora(targets="all-linear", **options):
    """Its B is random, since at zero it would hide a wrong A."""
    settings = {"r": 4, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    return pytest.importorskip("peft").LoraConfig(target_modules=targets, **settings)


def adapted(model, config):
    torch.manual_seed(2)
    return pytest.importorskip("peft").get_peft_model(model, config).eval()


def quantized(format="nvfp4", family="qwen2", dtype=torch.float32, device="cpu"):
    return ops.quantize(tiny(family, dtype, device), format)


def decoded(model, stock):
    """`stock` with the weights that `model` holds in codes."""
    names = names_of(model, QuantizedLinear)
    return with_weights(stock, {name: model.get_submodule(name)._decoded_weight(torch.float32) for name in names})


def learning(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def gradients(model, ids=IDS, **inputs):
    """The loss, and the gradients of all that learns as one vector."""
    loss = model(ids, **{"labels": ids} | inputs).loss
    return loss.detach(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, learning(model).values())])


def saved_by_autograd(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda each: each):
        function()
    return saved


def trainer_settings(folder, **options):
    plain = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 0.1, "optim": "sgd", "use_cpu": True}
    quiet = {"logging_steps": 1, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    return {"output_dir": str(folder)} | plain | quiet | options


def trained(model, folder, **options):
    """Each step's loss under `Trainer`. The samples count unequal numbers of tokens."""
    rows = [
        {"input_ids": ids, "labels": ids.where(torch.arange(len(ids)) > 2 * place, -100)}
        for place, ids in enumerate(token_ids("cpu", batch=4))
    ]
    settings = transformers.TrainingArguments(**trainer_settings(folder, **options))
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
