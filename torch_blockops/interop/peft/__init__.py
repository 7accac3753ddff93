"""Importing this lets PEFT's stock calls add LoRA to quantized layers, and merge it. It follows the import of PEFT.

PEFT has no registry that its saved adapters consult, so a few of its methods are wrapped. On a model that is neither
quantized nor patched, each wrapper only calls the method.
"""

from torch_blockops.interop.peft import _compat, fusing, injection, merging, saving

_compat.wrap_methods(
    inject=injection.inject,
    place_adapter=injection.place_adapter,
    merge_model=merging.merge_model,
    unload_model=merging.unload_model,
    unload_mixed_model=merging.unload_model,
    name_to_save=saving.name_to_save,
    merge_layer=merging.merge_layer,
    unmerge_layer=merging.unmerge_layer,
)
if _compat.has_known_forward():
    _compat.wrap_methods(forward=fusing.forward)
