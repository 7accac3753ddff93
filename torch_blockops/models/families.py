"""The Hugging Face families that `patch` knows."""

from dataclasses import dataclass, replace

from torch_blockops.models.wiring import Wiring


@dataclass(frozen=True)
class Family:
    """Its classes are `<prefix>RMSNorm`, `<prefix>MLP`, `<prefix>Attention` and `<prefix>DecoderLayer`."""

    title: str
    package: str
    prefix: str
    wiring: Wiring
    eps_attribute: str = "variance_epsilon"
    # A norm with an offset keeps its input's dtype. One without promotes it to its weight's.
    weight_offset: float = 0.0
    # The classes that generate, less the prefix, each with the path to its stack of layers.
    decoders: tuple[tuple[str, str], ...] = (("ForCausalLM", "model"),)

    @property
    def module(self) -> str:
        return f"transformers.models.{self.package}.modeling_{self.package}"


_LLAMA = Wiring()
_QWEN2 = replace(_LLAMA, window="self_attn.sliding_window")
_QWEN3 = replace(_QWEN2, head_norms=("self_attn.q_norm", "self_attn.k_norm"))
_GEMMA3 = replace(
    _QWEN3,
    attention=replace(_LLAMA.attention, output_norm="post_attention_layernorm"),
    mlp=replace(_LLAMA.mlp, norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm"),
)

FAMILIES = (
    Family("Llama", "llama", "Llama", _LLAMA),
    Family("Mistral", "mistral", "Mistral", replace(_LLAMA, window="self_attn.config.sliding_window")),
    Family("Qwen2", "qwen2", "Qwen2", _QWEN2),
    Family("Qwen3", "qwen3", "Qwen3", _QWEN3),
    Family(
        "Gemma 3",
        "gemma3",
        "Gemma3",
        _GEMMA3,
        eps_attribute="eps",
        weight_offset=1.0,
        decoders=(("ForCausalLM", "model"), ("ForConditionalGeneration", "model.language_model")),
    ),
)
