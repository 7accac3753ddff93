"""`blockops compare` on the CPU, with every 4-bit layer rounding its input and its weight to FP8 as on Hopper.

python -m benchmarks.activations_kl ORIGINAL QUANTIZED --text text.txt
"""

import argparse
from pathlib import Path
from unittest import mock

import torch

from torch_blockops.checkpoints.compare import compare
from torch_blockops.nn.fp4_linear import FP4Linear


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("quantized", help="a checkpoint in NVFP4 or MXFP4, whose head is not quantized")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--context", type=int, default=2048)
    options = parser.parse_args()
    with mock.patch.object(FP4Linear, "_takes_fp8", lambda layer, x: True):
        found = compare(
            options.original, options.quantized, options.text, options.context, torch.device("cpu"), torch.float32
        )
    print(f"Perplexity {found.quantized_perplexity:.2f}, against the original's {found.original_perplexity:.2f}")
    print(f"Mean KL {found.mean_kl:.3f}, and top-1 agreement {found.top1_agreement:.1%}")


if __name__ == "__main__":
    main()
