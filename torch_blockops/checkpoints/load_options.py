"""Sorts the keywords of `from_pretrained` by the step of `load` that takes them."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_blockops.ops import checks

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_HUB = "revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download", "code_revision"
_FILES = "variant", "key_mapping", "disable_mmap"
_IMPLEMENTATIONS = "attn_implementation", "experts_implementation"
_PLACEMENT = "device_map", "max_memory", "offload_folder"
_SHARDING = "distributed_config", "tp_plan", "tp_size", "device_mesh"
# Each has one value that says what `load` does anyway.
_FIXED = {
    "use_safetensors": (True, "it reads no other files"),
    "weights_only": (True, "it unpickles nothing"),
    "ignore_mismatched_sizes": (False, "it initializes no weights"),
    "offload_buffers": (True, "quantized weights are buffers"),
    "quantization_config": (None, "the files or `quantize` give the format"),
}
# They ask for nothing while they are None or False, as a wrapper of `from_pretrained` passes them.
_REFUSED = {
    **dict.fromkeys(("use_kernels", "kernel_config"), "it runs no kernels from the Hub; use torch_blockops.patch"),
    "adapter_kwargs": "it applies no adapter; give the model to PeftModel.from_pretrained",
    "gguf_file": "it reads only safetensors files",
    "state_dict": "it reads the tensors from files",
}
# `from_pretrained` takes these for older programs, and does nothing with them.
_IGNORED = "low_cpu_mem_usage", "offload_state_dict", "_fast_init"


@dataclass(frozen=True)
class LoadOptions:
    dtype: torch.dtype | None
    hub: dict[str, Any]
    files: dict[str, Any]
    implementations: dict[str, Any]
    placement: dict[str, Any]
    sharding: dict[str, Any]
    output_loading_info: bool
    trust_remote_code: bool
    config: Any
    generation_config: Any
    # What is left must be settings of the model's configuration.
    overrides: dict[str, Any]

    @classmethod
    def of(cls, device: Any, dtype: Any, keywords: dict[str, Any]) -> "LoadOptions":
        for name, cause in _REFUSED.items():
            if keywords.get(name):
                raise TypeError(f"blockops.load: {name} is no keyword of load, since {cause}")
        rest = {name: value for name, value in keywords.items() if name not in (*_REFUSED, *_IGNORED)}

        def taken(names: tuple[str, ...]) -> dict[str, Any]:
            return {name: value for name in names if (value := rest.pop(name, None)) is not None}

        for name, value in taken(tuple(_FIXED)).items():
            if value is not _FIXED[name][0]:
                raise ValueError(f"blockops.load: {name} cannot be {value!r}, since {_FIXED[name][1]}")
        # Many models' cards spell it so.
        if (older_attention := rest.pop("_attn_implementation", None)) and not rest.get("attn_implementation"):
            rest["attn_implementation"] = older_attention
        older_dtype = rest.pop("torch_dtype", None)
        options = cls(
            dtype=_dtype_named(older_dtype if dtype is None else dtype),
            hub=taken(_HUB),
            files=taken(_FILES),
            implementations=taken(_IMPLEMENTATIONS),
            placement=taken(_PLACEMENT),
            sharding=taken(_SHARDING),
            output_loading_info=bool(rest.pop("output_loading_info", None)),
            trust_remote_code=rest.pop("trust_remote_code", None) is True,
            config=rest.pop("config", None),
            generation_config=rest.pop("generation_config", None),
            overrides=rest,
        )
        if options.generation_config is not None and not hasattr(options.generation_config, "to_dict"):
            kind = type(options.generation_config).__name__
            raise TypeError(f"blockops.load: generation_config is a {kind}, but must be a GenerationConfig")
        if list(options.sharding) == ["device_mesh"]:
            raise ValueError("blockops.load: device_mesh splits nothing by itself, so give distributed_config too")
        ways = ["device"] * (device is not None) + ["device_map"] * ("device_map" in options.placement)
        if len(ways := [*ways, *list(options.sharding)[:1]]) > 1:
            raise ValueError(f"blockops.load: {ways[0]} and {ways[1]} both place the model, so give only one")
        return options


def _dtype_named(dtype: Any) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    named: Any = vars(torch).get(dtype, dtype) if isinstance(dtype, str) else dtype
    return checks.dtype_argument("load", named, DTYPES)
