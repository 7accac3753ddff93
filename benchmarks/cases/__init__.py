"""What is measured, in bf16. To add an op, add a `Case` to its family's list."""

from dataclasses import replace

from benchmarks.cases import (
    attention,
    floats,
    fused_products,
    gated_delta,
    lp_norms,
    pools,
    quantized,
    sampling,
    training,
)

_GROUPS = {
    "inference": [*floats.CASES, *quantized.CASES],
    "embeddings": lp_norms.ROW_CASES,
    "vision": [*pools.CASES, *lp_norms.CHANNEL_CASES],
    "training": training.CASES,
    "decoding": [*attention.CASES, *gated_delta.CASES, *fused_products.CASES, *sampling.CASES],
}
CASES = {case.name: replace(case, group=group) for group, cases in _GROUPS.items() for case in cases}
