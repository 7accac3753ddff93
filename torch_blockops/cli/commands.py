"""Runs each command, and prints its report."""

from argparse import Namespace

import torch

from torch_blockops.checkpoints.compare import compare
from torch_blockops.checkpoints.convert import convert
from torch_blockops.models.quantize import PARTIAL_BLOCKS
from torch_blockops.models.recipes import RECIPES

_WORST_SHOWN = 5


def run_quantize(options: Namespace, device: torch.device) -> None:
    result = convert(options.model, options.out.expanduser(), options.format, options.skip, options.scale_rule, device)
    before, after = result.bytes_before, result.bytes_after
    print(f"Wrote {options.out}, with {len(result.errors)} layers in {options.format}.")
    print(f"Weights: {_size(before)} before, {_size(after)} after ({after / before:.0%}).")
    print("Largest errors, relative to the weight's norm:")
    for name, error in sorted(result.errors.items(), key=lambda item: -item[1])[:_WORST_SHOWN]:
        print(f"  {error:6.2%}  {name}")
    if result.unfit:
        print(f"Left unquantized, since their width is not a multiple of {RECIPES[options.format].width_multiple}:")
        for name, width in result.unfit.items():
            print(f"  {width:6}  {name}")
    if result.has_partial_blocks:
        print(f"Note: {PARTIAL_BLOCKS}.")


def run_compare(options: Namespace, device: torch.device) -> None:
    dtype = getattr(torch, options.dtype) if options.dtype else None
    result = compare(options.model, options.quantized, options.text, options.context, device, dtype)
    arithmetic = str(result.dtype).removeprefix("torch.")
    print(f"{result.predictions} tokens predicted, in windows of {result.context}, in {arithmetic} on {device}.")
    print(f"Perplexity, original:   {result.original_perplexity:.3f}")
    print(f"Perplexity, quantized:  {result.quantized_perplexity:.3f}")
    print(f"Mean KL divergence:     {result.mean_kl:.5f}")
    print(f"Top-1 agreement:        {result.top1_agreement:.2%}")


def _size(count: int) -> str:
    unit, name = next(each for each in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if count >= each[0])
    return f"{count / unit:.1f} {name}"
