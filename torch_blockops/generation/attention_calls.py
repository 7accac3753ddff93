"""What the masks and the attention functions of `transformers` mean for one new token."""

import functools
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils

from torch_blockops import _compat
from torch_blockops.models import originals
from torch_blockops.tracing.algebra import Terms
from torch_blockops.tracing.graph import Node, Untraceable, leaves
from torch_blockops.tracing.symbols import Held, StandIn, Symbol
from torch_blockops.tracing.tracer import Facts, Tracer, is_plain, paths, unheld

_FUSED = "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4"
# They reach an attention function among the model's other keywords, and mean nothing to it in a step.
_PASSED_ALONG = "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "is_causal"
_MASK_INPUTS = "config", "inputs_embeds", "attention_mask", "cache", "past_key_values", "position_ids", "layer_idx"
_MASKS = {
    "full_attention": "create_causal_mask",
    "sliding_attention": "create_sliding_window_causal_mask",
    "chunked_attention": "create_chunked_causal_mask",
    "linear_attention": "create_recurrent_attention_mask",
}


class Padding(StandIn):
    """Stands for `attention_mask`, which only the makers of masks may read."""

    def __getattr__(self, name: str) -> Any:
        raise Untraceable("it reads the attention mask by itself")


@dataclass(frozen=True)
class Mask:
    """A token sees itself and those before it: all, the last `window`, or with `is_chunked` those of its chunk."""

    window: int | None = None
    is_chunked: bool = False


def is_mask_maker(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_stock = name.startswith("create_") and getattr(masking_utils, name, None) is function
    return is_stock and originals.is_library_code(function)


def mask_from(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    config, name = given["config"], function.__name__
    if type(given.get("attention_mask")) is Mask:
        return given["attention_mask"]
    if _is_all_text(given.get("block_sequence_ids")):
        del given["block_sequence_ids"]
    overlays = [
        key for key, each in given.items() if key not in _MASK_INPUTS and each is not None and type(each) is not bool
    ]
    if overlays or "bidirectional" in name or not getattr(config, "is_causal", True):
        raise Untraceable("attention is not causal, or its mask has an overlay")
    if type(given.get("attention_mask")) is not Padding:
        raise Untraceable("it makes a mask from something other than the padding")
    if name != "create_masks_for_generate":
        return _mask(name, config)
    config = config.get_text_config()
    if hasattr(config, "layer_types"):
        return {kind: _mask(_MASKS.get(kind, kind), config) for kind in config.layer_types}
    sizes = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    kinds = [kind for kind, size in sizes.items() if getattr(config, size, None) is not None]
    return _mask(_MASKS[(*kinds, "full_attention")[0]], config)


def _is_all_text(blocks: Any) -> bool:
    """An image's tokens share a block, within which they see ahead. Those of text have -1."""
    if type(blocks) is not Symbol or blocks.node_.target is not torch.full:
        return False
    node = blocks.node_
    return node.args[1:] == (-1,) and node.example.dtype is torch.int64 and not _compat.version_of(node.example)


def _mask(maker: str, config: Any) -> Mask | None:
    if maker == _MASKS["sliding_attention"]:
        return Mask(int(config.sliding_window))
    if maker == _MASKS["chunked_attention"]:
        return Mask(int(config.attention_chunk_size), True)
    if maker not in _MASKS.values():
        raise Untraceable(f"it has a mask of another kind, {maker}")
    return Mask() if maker == _MASKS["full_attention"] else None


def scoring(name: str, eager: Any, module: Held, mask: Mask, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The scale, the soft cap and the sinks with which this implementation attends."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    facts = module.tracer_.facts
    for table in (ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS):
        function = table.get(name)
        facts.add(f"{facts.constant(table)}.get({name!r}) is {facts.constant(function)}")
        if name not in ("eager", "sdpa", *_FUSED) or not originals.is_library_code(function):
            raise Untraceable(f"the attention implementation {name!r} is not one of transformers' own")
    options = {key: each for key, each in options.items() if each is not None and key not in _PASSED_ALONG}
    if options.pop("dropout", 0):
        raise Untraceable("attention has dropout")
    # The masks follow the config, while flash attention follows the layer's own copy.
    if options.pop("sliding_window", mask.window) != mask.window:
        raise Untraceable("a layer and the config have different windows")
    for key, each in options.items():
        if key not in ("scaling", "softcap", "s_aux") and not (key.startswith("output_") and each is False):
            raise Untraceable(f"attention is given {key}")
    if name == "eager":
        return _eager_scoring(unheld(eager), module, options)
    # SDPA has neither a cap nor sinks.
    softcap, sinks = (None if name == "sdpa" else options.get(key) for key in ("softcap", "s_aux"))
    return options.get("scaling"), softcap, sinks


class _EagerTracer(Tracer):
    def is_symbolic(self, source: str, value: Any) -> bool:
        return False

    def add(self, node: Node) -> Any:
        if node.name == "dropout" and node.kwargs.get("p") == 0:
            return Symbol(self, node.args[0])
        return super().add(node)


def _repeated(x: Any, groups: int) -> Any:
    batch, heads, length, width = (x.shape[at] for at in range(4))
    spread = x[:, :, None, :, :].expand(batch, heads, groups, length, width)
    return x if groups == 1 else spread.reshape(batch, heads * groups, length, width)


def _eager(groups: int, scale: float, cap: float | None, q: Any, k: Any, v: Any, mask: Any, sinks: Any) -> Any:
    scores = (q @ _repeated(k, groups).transpose(2, 3)) * scale
    scores = (scores if cap is None else (scores / cap).tanh() * cap) + mask
    if sinks is None:
        shares = scores.softmax(-1)
    else:
        scores = torch.cat((scores, sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[-2], -1)), -1)
        shares = (scores - scores.max(-1, True).values).softmax(-1)[..., :-1]
    return (shares @ _repeated(v, groups)).transpose(1, 2)


def _eager_scoring(function: Any, module: Held, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Each family has an eager function of its own, so it is traced."""
    own, groups = Facts(), module.num_key_value_groups if hasattr(module, "num_key_value_groups") else 1

    def run(tracer: Tracer) -> Any:
        inputs = [tracer.input(name) for name in ("q", "k", "v", "mask")]
        numbers = {key: each for key, each in options.items() if is_plain(each)}
        held = Held(tracer, module.source_, module.value_)
        return tracer.lower(tracer.run(function, (held, *inputs), {"dropout": 0.0, **numbers})[0])

    try:
        first, *others = paths(_EagerTracer, own, run)
    finally:
        module.tracer_.facts.add(f"{module.tracer_.facts.constant(own.test())}(self)")
    reads = [node for node in first.nodes if node.kind == "read"]
    products = [node for node in first.nodes if node.name == "mul"]
    numbers = {each for node in products for each in leaves(node.args) if type(each) in (int, float) and each > 0}
    if not others and len(reads) < 2 and not any(node.writes for node in first.nodes):
        terms, sinks = Terms(), reads[0] if reads else None
        for scale, cap in itertools.product(numbers, (None, *numbers)):
            if terms.equal(first.result, functools.partial(_eager, groups, scale, cap), *first.nodes[:4], sinks):
                return scale, cap, None if sinks is None else module.tracer_.lift(sinks.target, sinks.held)
    raise Untraceable("its eager attention is not a softmax of scaled products")
