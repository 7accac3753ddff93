"""The loop: the stock prefill, and then one step after another, with the host a few tokens behind the GPU."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from torch_blockops.generation import cuda, workspace
from torch_blockops.generation.choice import Chooser
from torch_blockops.generation.plan import Plan, decoding
from torch_blockops.generation.step import Step
from torch_blockops.generation.transcript import Transcript
from torch_blockops.models import families

# The steps that are queued beyond the one whose token the host waits for. They are wasted if that token is the last.
_AHEAD = 2


def generate(model: Any, plan: Plan) -> Any:
    transcript = Transcript(plan.input_ids, plan.criteria, plan.config._pad_token_tensor, plan.streamer)
    on_gpu = plan.device.type == "cuda"
    with torch.cuda.device(plan.device) if on_gpu else contextlib.nullcontext():
        held = workspace.take(model, plan.device)
        _decode(model, plan, transcript, held)
        if on_gpu:
            # The next call may use the workspace on another stream.
            torch.cuda.current_stream().synchronize()
        workspace.put_back(model, held)
    if plan.streamer is not None:
        plan.streamer.end()
    if plan.config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=transcript.sequences(), **{plan.cache_name: plan.cache})
    return transcript.sequences()


def _prefill(model: Any, plan: Plan, held: workspace.Workspace) -> Chooser:
    outputs = model._prefill(plan.input_ids, plan.config, dict(plan.model_inputs))
    if plan.input_ids.shape[1] > families.last_plain_length(model):
        # It may have started over, in a cache of its own.
        plan.model_inputs[plan.cache_name] = outputs[plan.cache_name]
    logits = outputs.logits[:, -1]
    chooser = Chooser(plan.choice, plan.input_ids, logits.shape[-1], held)
    chooser.prepare()
    chooser.choose(logits)
    return chooser


def _start_reading(tokens: Tensor) -> Callable[[], Tensor]:
    return cuda.start_reading(tokens[:, 0]) if tokens.is_cuda else tokens[:, 0].clone().cpu


def _decode(model: Any, plan: Plan, transcript: Transcript, held: workspace.Workspace) -> None:
    # A cache that the caller sees must hold the padding of finished sequences, which only the host knows of.
    feeds_padding = plan.keeps_cache and transcript.padding is not None and len(plan.input_ids) > 1
    # Nor can a step past the end be taken out of a recurrent state.
    is_exact = feeds_padding or (plan.keeps_cache and plan.program.recurrent)
    ahead = 0 if is_exact or transcript.has_custom_criteria else _AHEAD

    chooser = _prefill(model, plan, held)
    unread = collections.deque([_start_reading(chooser.tokens)])
    # Someone is waiting for the first token, so it goes out before the step is set up.
    if plan.streamer is not None and transcript.append(unread.pop()()):
        return
    with decoding(model):
        step = Step(model, plan, chooser, _AHEAD, held)
        while True:
            while len(unread) <= ahead and transcript.count + len(unread) < plan.most_tokens:
                step.take()
                unread.append(_start_reading(chooser.tokens))
            if transcript.append(unread.popleft()()):
                break
            if feeds_padding:
                chooser.tokens.copy_(transcript.last)

    if chooser.noise is not None:
        chooser.noise.undo(len(unread))
    if plan.keeps_cache:
        # The last token has not been through the model.
        step.hand_back(transcript.count - 1)
