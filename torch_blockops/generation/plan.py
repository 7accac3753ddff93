"""Reads a call's arguments, and refuses each one that the loop does not know. Nothing is changed here."""

import contextlib
import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import cache_utils

from torch_blockops.generation import longrope, model_checks
from torch_blockops.generation.choice import Choice, read_processors
from torch_blockops.generation.program import Program, Signature, program_of
from torch_blockops.generation.recurrent import is_recurrent
from torch_blockops.generation.refusal import RefusedError
from torch_blockops.models import families

# Earlier releases prefill in other ways, and do not say whether a cache is the caller's.
_OLDEST_TRANSFORMERS = 5, 17
_CACHE_NAMES = "cache", "past_key_values"
_STEP_INPUTS = "input_ids", "inputs_embeds", "attention_mask", "position_ids", "tokenizer", *_CACHE_NAMES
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
    program: Program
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

    device = model.device
    if torch.is_autocast_enabled(device.type):
        raise RefusedError("autocast is on")
    if not everywhere:
        model_checks.check_gpu(device)
    cache_name = next((name for name in _CACHE_NAMES if inputs.get(name) is not None), None)
    if cache_name is None or not inputs.get("use_cache"):
        raise RefusedError("use_cache is off")
    cache = inputs[cache_name]
    if type(cache) is not cache_utils.DynamicCache:
        raise RefusedError(f"the cache is a {type(cache).__name__}")
    with decoding(model):
        program = program_of(model, _signature(model, input_ids, inputs, cache_name), cache)
    if not everywhere:
        model_checks.check_heads(program.heads)
    _check_cache(cache, program)
    past = int(cache.get_seq_length(min(program.windows)))
    length, starts = _read_padding(input_ids, inputs, past, config)
    if (past or length) <= families.last_plain_length(model) < length + most_tokens - 1:
        raise RefusedError("the model starts over at original_max_position_embeddings, which this call may reach")
    last = inputs["position_ids"][..., -1]
    if program.angles and ((last < 0) | (last >= length)).any():
        raise RefusedError("position_ids go beyond the sequence's length")
    for table in program.angles:
        longrope.check_steps(table.find(model), last + 1, most_tokens - 1)
    return Plan(
        input_ids=input_ids,
        criteria=criteria,
        config=config,
        streamer=named.get("streamer"),
        model_inputs=inputs,
        cache_name=cache_name,
        device=device,
        program=program,
        choice=choice,
        most_tokens=most_tokens,
        starts=starts,
        next_positions=last + 1,
    )


def decoding(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Some releases of `transformers` switch the experts' implementation after the prefill."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


def _signature(model: Any, input_ids: Tensor, inputs: dict[str, Any], cache_name: str) -> Signature:
    positions, batch = inputs.get("position_ids"), len(input_ids)
    if positions is None or positions.ndim not in (2, 3) or positions.is_floating_point():
        raise RefusedError("position_ids is not a matrix of integers")
    others = {name: each for name, each in inputs.items() if name not in _STEP_INPUTS and each is not None}
    # Remote code may be given `cache_position`.
    if set(others) - {"use_cache", "logits_to_keep"} or not type(model).__module__.startswith("transformers."):
        # It drops what only the prefill needs, such as the images.
        prepared = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **inputs)
        others = {name: each for name, each in prepared.items() if name not in _STEP_INPUTS and each is not None}
    constants = {name: each for name, each in others.items() if type(each) in (bool, int, float, str)}
    layers, unknown = (
        tuple(map(type, inputs[cache_name].layers)),
        tuple(name for name in others if name not in constants),
    )
    shape = *positions.shape[:-2], batch
    return Signature(model.device, shape, batch, cache_name, layers, tuple(constants.items()), unknown)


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
    given += [name for name in _RECORDS if inputs.get(name)]
    given += [name for name in _RECORDS if config.return_dict_in_generate and getattr(config, name)]
    given += ["is_assistant"] if config.is_assistant else []
    given += [] if isinstance(inputs.get("logits_to_keep", 0), int) else ["logits_to_keep"]
    if given:
        raise RefusedError(f"{given[0]} is given")


def _check_cache(cache: Any, program: Program) -> None:
    if cache.offloading:
        raise RefusedError("the cache is offloaded")
    # A cache that was made without a config has no layers yet, and will keep every token.
    if cache.layers and len(cache.layers) <= max(program.windows):
        raise RefusedError("the cache and the model have different numbers of layers")
    if not all(is_recurrent(cache.layers[index]) for index in program.recurrent):
        raise RefusedError("the cache records its past")
    for index, window in program.windows.items() if cache.layers else ():
        held = cache.layers[index]
        if type(held) not in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
            raise RefusedError(f"the cache holds a {type(held).__name__}")
        if held.is_sliding and (getattr(held, "record_past", False) or held.sliding_window < 2):
            raise RefusedError("the cache records its past, or has a window of one token")
        if held.is_sliding and held.sliding_window != window:
            raise RefusedError("the cache and the model have different windows")


def _read_padding(input_ids: Tensor, inputs: dict[str, Any], past: int, config: Any) -> tuple[int, Tensor | None]:
    embeddings, mask = inputs.get("inputs_embeds"), inputs.get("attention_mask")
    given = (input_ids if embeddings is None else embeddings).shape[1]
    # The inputs are the whole sequence or only what follows the cache. The mask is always of the whole.
    length = getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]
    is_whole, is_rest = length == given, length == past + given and embeddings is None
    if length is None or length <= past or not (is_whole or is_rest) or (past and config.prefill_chunk_size):
        raise RefusedError("the inputs, the mask and the cache do not line up")
    if mask is None:
        return length, None
    if mask.ndim != 2 or mask.shape[0] != input_ids.shape[0]:
        raise RefusedError("the attention mask is not a row for each sequence")
    padding = mask == 0
    if (padding[:, 1:] > padding[:, :-1]).any():
        raise RefusedError("the attention mask has padding that is not on the left")
    return length, padding.sum(1)
