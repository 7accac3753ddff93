"""The true exceptions: what tracing a model's modules does not tell."""

import math
from typing import Any

# The fast loop does not call `prepare_inputs_for_generation` for each token. These families have one of their own, and
# it treats all steps alike, up to `last_plain_length`.
OWN_PREPARATIONS = "gemma3", "gemma4", "gemma4_unified", "phi3", "phimoe"


def package_of(function: Any) -> str:
    return function.__module__.removeprefix("transformers.models.").partition(".")[0]


def last_plain_length(model: Any) -> float:
    """Phi-3 drops its cache and starts over when a sequence grows beyond this."""
    is_phi = package_of(type(model).prepare_inputs_for_generation) in ("phi3", "phimoe")
    return (getattr(model.config, "original_max_position_embeddings", None) if is_phi else None) or math.inf
