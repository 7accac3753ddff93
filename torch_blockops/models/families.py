"""The Hugging Face families that `patch` knows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """Its classes are `<prefix>RMSNorm`, `<prefix>MLP`, `<prefix>Attention` and `<prefix>DecoderLayer`.

    Its RoPE must be rotate-half over the whole head.
    """

    title: str
    package: str
    prefix: str
    eps_attribute: str = "variance_epsilon"
    # A norm with an offset keeps its input's dtype. One without promotes it to its weight's.
    weight_offset: float = 0.0
    # Whether attention and the MLP each have a norm after them, as well as before.
    norms_outputs: bool = False

    @property
    def module(self) -> str:
        return f"transformers.models.{self.package}.modeling_{self.package}"


FAMILIES = (
    Family("Llama", "llama", "Llama"),
    Family("Mistral", "mistral", "Mistral"),
    Family("Qwen2", "qwen2", "Qwen2"),
    Family("Qwen3", "qwen3", "Qwen3"),
    Family("Gemma 3", "gemma3", "Gemma3", eps_attribute="eps", weight_offset=1.0, norms_outputs=True),
)
