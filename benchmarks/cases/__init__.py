"""What is measured: LLaMA-3-8B's shapes in bf16. To add an op, add a `Case` to its family's list."""

from benchmarks.cases import floats, quantized

CASES = {case.name: case for case in (*floats.CASES, *quantized.CASES)}
