"""The rewrites, in the order in which they run. The later ones fuse ops that the earlier ones put in."""

from torch_blockops.compiler.rules import add_norm, fused_quantizer, gated, qk_norm, rms_norm, rope, shared_quantizer

RULES = [rule.apply for rule in (rope, gated, rms_norm, add_norm, qk_norm, shared_quantizer, fused_quantizer)]
