import argparse
import functools
from pathlib import Path

import torch

from torch_blockops import __version__
from torch_blockops.calibration.fit import FEWEST_TOKENS
from torch_blockops.checkpoints.calibration_text import TOKENS_READ, TOKENS_WRITTEN
from torch_blockops.cli import generate
from torch_blockops.quantization.formats import FORMATS, MXFP4, NVFP4

_MODEL = "a folder, or the name of a model on the Hugging Face Hub"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="blockops", description="Quantize a checkpoint, measure it, and run it.")
    top.add_argument("--version", action="version", version=f"torch-blockops {__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    summary = "write a quantized copy of a checkpoint, shard by shard"
    quantize = commands.add_parser("quantize", help=summary, description=summary)
    quantize.add_argument("model", metavar="MODEL", help=_MODEL)
    quantize.add_argument("out", metavar="OUT", type=Path, help="the folder to write, which must not exist")
    quantize.add_argument("--format", required=True, choices=FORMATS)
    quantize.add_argument("--head", choices=FORMATS, help="a format for the head (default: leave it)")
    quantize.add_argument(
        "--skip",
        metavar="NAME",
        nargs="+",
        action="extend",
        default=[],
        help="layers to leave, each by whole parts of its dotted name, such as down_proj or layers.0",
    )
    rounding = quantize.add_mutually_exclusive_group()
    rounding.add_argument(
        "--calibrate",
        metavar="FILE",
        nargs="?",
        type=Path,
        const=True,
        help="fit the weights on UTF-8 text, on a .jsonl of text or messages, or on text that the model writes",
    )
    quantize.add_argument(
        "--calibration-tokens",
        metavar="TOKENS",
        type=functools.partial(_count, FEWEST_TOKENS),
        help=f"the most to read (default: {TOKENS_READ}), or how many to write (default: {TOKENS_WRITTEN})",
    )
    rounding.add_argument(
        "--scale-rule",
        choices=NVFP4.scale_rules + MXFP4.scale_rules,
        help="for nvfp4 (default: mse) or mxfp4 (default: even)",
    )

    summary = "print two models' perplexities, their mean KL divergence and their top-1 agreement"
    compare = commands.add_parser("compare", help=summary, description=summary)
    compare.add_argument("model", metavar="MODEL", help=f"the original: {_MODEL}")
    compare.add_argument("quantized", metavar="QUANTIZED", help="the model to measure, given in the same way")
    compare.add_argument("--text", metavar="FILE", required=True, type=Path, help="UTF-8 text, all of which is used")
    compare.add_argument(
        "--context",
        metavar="TOKENS",
        type=functools.partial(_count, 2),
        default=2048,
        help="a window's length (default: 2048)",
    )
    compare.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="default: that of MODEL")

    for command in (quantize, compare, generate.add_parser(commands)):
        command.add_argument("--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    return top


def _count(least: int, text: str) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(text)


def _device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if text not in present:
        raise argparse.ArgumentTypeError(f"this machine has no {text!r}, only {', '.join(present)}")
    return torch.device(text)
