"""Earlier releases patched five families by name, and their pickles hold only those names."""

import importlib
import sys
from typing import Any

import torch

from torch_blockops.models.recognition.attentions import Note

_PARTS = {"RMSNorm": "norm", "MLP": "rewired", "Attention": "attention", "DecoderLayer": "rewired"}
_CLASSES = {
    family + part: (f"transformers.models.{family.lower()}.modeling_{family.lower()}", kind)
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma3")
    for part, kind in _PARTS.items()
}


def class_named(name: str) -> tuple[type, str] | None:
    """The stock class and its kind. A library such as Liger binds the name in the model's module to one of its own."""
    if name not in _CLASSES:
        return None
    home, kind = _CLASSES[name]
    classes: list[Any] = [getattr(importlib.import_module(home), name), torch.nn.Module]
    for cls in classes:
        if isinstance(cls, type):
            if (cls.__module__, cls.__name__) == (home, name):
                return cls, kind
            classes += cls.__subclasses__()
    return None


def note_of(attention: Any, stock: type) -> Note:
    """Those releases patched an attention only if its tables came from the family's own module."""
    tensors: Any = tuple(enumerate([...] * 4))
    kind = getattr(attention, "layer_type", None) if stock.__name__ == "Gemma3Attention" else None
    try:
        cls = getattr(sys.modules[stock.__module__], stock.__name__.replace("Attention", "RotaryEmbedding"))
        rotary = cls(attention.config)
    # The config may be that of another release of `transformers`. The stock rotation then runs.
    except Exception:
        rotary = None
    return "apply_rotary_pos_emb", tensors, rotary, tensors[:2] + ((2, kind),) * bool(kind)
