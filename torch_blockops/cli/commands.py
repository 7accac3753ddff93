"""Runs each command, and prints its report."""

from argparse import Namespace

import torch

from torch_blockops.checkpoints.calibration_text import CalibrationText
from torch_blockops.checkpoints.compare import compare
from torch_blockops.checkpoints.convert import convert
from torch_blockops.quantization import report
from torch_blockops.quantization.formats import FORMATS

_WORST_SHOWN = 5


def run_quantize(options: Namespace, device: torch.device) -> None:
    out = options.out.expanduser()
    text = _calibration_text(options)
    result = convert(options.model, out, options.format, options.skip, options.scale_rule, device, options.head, text)
    before, after = result.bytes_before, result.bytes_after
    head = f", and the head in {options.head}" if options.head else ""
    print(f"Wrote {options.out}, with {len(result.errors) - len(result.choice.head)} layers in {options.format}{head}.")
    print(f"Weights: {_size(before)} before, {_size(after)} after ({after / before:.0%}).")
    if text:
        print(f"Calibrated on {result.calibration_tokens} tokens.")
    print(report.share_line(result.share))
    for line in report.reason_lines(result.choice.reasons):
        print(line)
    if result.not_copied:
        print(f"Not copied: {', '.join(result.not_copied)}")
    print("Largest errors, relative to the weight's norm:")
    for name, error in sorted(result.errors.items(), key=lambda item: -item[1])[:_WORST_SHOWN]:
        print(f"  {error:6.2%}  {name}")
    if result.choice.unfit:
        print(f"Left unquantized, since their width is not a multiple of {FORMATS[options.format].width_multiple}:")
        for name, width in result.choice.unfit.items():
            print(f"  {width:6}  {name}")
    for warning in result.warnings:
        print(f"Warning: {warning}.")


def _calibration_text(options: Namespace) -> CalibrationText | None:
    if options.calibrate is None:
        if options.calibration_tokens:
            raise ValueError("--calibration-tokens needs --calibrate")
        return None
    file = None if options.calibrate is True else options.calibrate.expanduser()
    return CalibrationText(file, options.calibration_tokens)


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
