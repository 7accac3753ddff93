"""Reads a call's arguments, and refuses each one that the loop does not know. Nothing is changed here."""

import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module
from transformers import cache_utils

from torch_blockops.generation import model_checks
from torch_blockops.generation.choice import Choice, read_processors
from torch_blockops.generation.fused_layer import window_of
from torch_blockops.generation.refusal import RefusedError
from torch_blockops.models.wiring import Wiring

# Earlier releases prefill in other ways, and do not say whether a cache is the caller's.
_OLDEST_TRANSFORMERS = 5, 17
_CACHE_NAMES = "cache", "past_key_values"
_STEP_INPUTS = "attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer"
_PREFILL_INPUTS = "inputs_embeds", "pixel_values", "token_type_ids", "mm_encoder_outputs"
_RECORDS = "output_scores", "output_logits", "output_attentions", "output_hidden_states"


@dataclass(frozen=True)
class Plan:
    # As `generate` prepared them.
    input_ids: Tensor
    criteria: Any
    config: Any
    streamer: Any
    model_inputs: dict[str, Any]
    cache_name: str

    device: torch.device
    decoder: str
    modules: Sequence[Module]
    layers: Sequence[tuple[Module, Wiring]]
    choice: Choice
    most_tokens: float
    # For each sequence, its first token that is not padding, and the position of its first new token.
    starts: Tensor | None
    next_positions: Tensor

    @property
    def cache(self) -> Any:
        return self.model_inputs[self.cache_name]

    @property
    def keeps_cache(self) -> bool:
        """Whether the caller will see it."""
        return bool(self.config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False))


def make(model: Any, args: Sequence[Any], kwargs: dict[str, Any], everywhere: bool) -> Plan | None:
    """Plan a call of `_sample`. Return None if it is all prefill, and raise `RefusedError` if it cannot be ours."""
    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < _OLDEST_TRANSFORMERS:
        raise RefusedError("transformers is older than {}.{}".format(*_OLDEST_TRANSFORMERS))
    model_checks.check_loop_methods(model)
    named = inspect.signature(transformers.GenerationMixin._sample).bind(model, *args, **kwargs).arguments
    input_ids, criteria, config = named["input_ids"], named["stopping_criteria"], named["generation_config"]
    limits = [each.max_length for each in criteria if type(each) is transformers.MaxLengthCriteria]
    most_tokens = min(limits, default=math.inf) - input_ids.shape[1]
    if most_tokens < 2 or input_ids.shape[0] == 0:
        return None
    inputs = named.get("model_kwargs", {})
    _check_options(named, config, inputs)
    choice = read_processors(named["logits_processor"], bool(config.do_sample), input_ids)

    device, decoder = model.device, model.get_submodule(model._blockops_decoder)
    if torch.is_autocast_enabled(device.type):
        raise RefusedError("autocast is on")
    modules = model_checks.modules_of_a_step(model, model._blockops_decoder)
    model_checks.check_modules(model, modules, device)
    layers = model_checks.wired_layers(decoder)
    model_checks.check_attention(decoder)
    if not everywhere:
        model_checks.check_kernels(decoder, layers, device)

    cache_name = next((name for name in _CACHE_NAMES if inputs.get(name) is not None), None)
    if cache_name is None or not inputs.get("use_cache"):
        raise RefusedError("use_cache is off")
    _check_cache(inputs[cache_name], layers)
    starts, next_positions = _read_padding(input_ids, inputs, inputs[cache_name].get_seq_length(), config)
    return Plan(
        input_ids=input_ids,
        criteria=criteria,
        config=config,
        streamer=named.get("streamer"),
        model_inputs=inputs,
        cache_name=cache_name,
        device=device,
        decoder=model._blockops_decoder,
        modules=modules,
        layers=layers,
        choice=choice,
        most_tokens=most_tokens,
        starts=starts,
        next_positions=next_positions,
    )


def _check_options(named: dict[str, Any], config: Any, inputs: dict[str, Any]) -> None:
    known = (
        "self",
        "input_ids",
        "logits_processor",
        "stopping_criteria",
        "generation_config",
        "streamer",
        "model_kwargs",
    )
    given = [name for name, value in named.items() if name not in known and value is not None and value is not False]
    known_inputs = *_CACHE_NAMES, *_STEP_INPUTS, *_PREFILL_INPUTS
    given += [name for name, value in inputs.items() if name not in known_inputs and not _is_unset(name, value)]
    given += [name for name in _RECORDS if config.return_dict_in_generate and getattr(config, name)]
    given += ["is_assistant"] if config.is_assistant else []
    given += [] if isinstance(inputs.get("logits_to_keep", 0), int) else ["logits_to_keep"]
    if given:
        raise RefusedError(f"{given[0]} is given")


def _is_unset(name: str, value: Any) -> bool:
    return value is None or (name in _RECORDS and value is False)


def _check_cache(cache: Any, layers: Sequence[tuple[Module, Wiring]]) -> None:
    if type(cache) is not cache_utils.DynamicCache:
        raise RefusedError(f"the cache is a {type(cache).__name__}")
    if cache.offloading:
        raise RefusedError("the cache is offloaded")
    # A cache that was made without a config has no layers yet, and will keep every token.
    if cache.layers and len(cache.layers) != len(layers):
        raise RefusedError("the cache and the model have different numbers of layers")
    for held, (layer, wiring) in zip(cache.layers, layers, strict=False):
        if type(held) not in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
            raise RefusedError(f"the cache holds a {type(held).__name__}")
        if held.is_sliding and (getattr(held, "record_past", False) or held.sliding_window < 2):
            raise RefusedError("the cache records its past, or has a window of one token")
        if held.is_sliding and held.sliding_window != window_of(layer, wiring):
            raise RefusedError("the cache and the model have different windows")


def _read_padding(input_ids: Tensor, inputs: dict[str, Any], past: int, config: Any) -> tuple[Tensor | None, Tensor]:
    embeddings, mask, positions = (inputs.get(name) for name in ("inputs_embeds", "attention_mask", "position_ids"))
    given = (input_ids if embeddings is None else embeddings).shape[1]
    # The inputs are the whole sequence or only what follows the cache. The mask is always of the whole.
    length = getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]
    is_whole, is_rest = length == given, length == past + given and embeddings is None
    if length is None or length <= past or not (is_whole or is_rest) or (past and config.prefill_chunk_size):
        raise RefusedError("the inputs, the mask and the cache do not line up")
    if positions is None or positions.ndim != 2 or positions.is_floating_point():
        raise RefusedError("position_ids is not a matrix of integers")
    last = positions[:, -1]
    if ((last < 0) | (last >= length)).any():
        raise RefusedError("position_ids go beyond the sequence's length")
    if mask is None:
        return None, last + 1
    if mask.ndim != 2 or mask.shape[0] != input_ids.shape[0]:
        raise RefusedError("the attention mask is not a row for each sequence")
    padding = mask == 0
    if (padding[:, 1:] > padding[:, :-1]).any():
        raise RefusedError("the attention mask has padding that is not on the left")
    return padding.sum(1), last + 1
