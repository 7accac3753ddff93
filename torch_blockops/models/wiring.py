"""How a decoder layer's modules are connected. The fused step reads this, and knows no family."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Branch:
    """`x + output_norm(output(mix(inputs(norm(x)))))`. Each string is a module's dotted name within the layer."""

    # The module that holds the projections and mixes their results.
    mixer: str
    norm: str
    inputs: tuple[str, ...]
    output: str
    output_norm: str | None = None


_QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"


@dataclass(frozen=True)
class Wiring:
    """Attention and then a gated MLP. The defaults are Llama's, and RoPE is rotate-half over the whole head."""

    attention: Branch = Branch("self_attn", "input_layernorm", _QKV, "self_attn.o_proj")
    mlp: Branch = Branch("mlp", "post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
    activation: str = "mlp.act_fn"
    # The norms of each head of q and of k.
    head_norms: tuple[str, str] | None = None
    # Attributes that hold numbers.
    head_dim: str = "self_attn.head_dim"
    scale: str = "self_attn.scaling"
    window: str | None = None
