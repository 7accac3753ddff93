"""Fine-tune a model through four-bit weights, with LoRA, and save the adapter.

pip install ".[transformers]" peft && python examples/finetune.py my-adapter [--text FILE]
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoTokenizer

import torch_blockops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONTEXT, BATCH = 128, 4


@torch.no_grad()
def mean_loss(model: Any, windows: Tensor) -> float:
    model.eval()
    return sum(model(ids, labels=ids).loss.item() * len(ids) for ids in windows.split(BATCH)) / len(windows)


def main(arguments: list[str]) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder for the adapter")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a 16-bit model's name or folder"
    )
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args(arguments)
    if options.steps < 1 or options.out.exists():
        parser.error("--steps must be positive, and the adapter's folder must not exist yet")

    try:
        text = options.text.read_text("utf-8-sig") if options.text else "".join(dict.fromkeys(topics.values()))
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        model = torch_blockops.load(options.model, quantize="nvfp4", device=DEVICE, dtype=dtype)
        tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    except UnicodeDecodeError:
        sys.exit(f"{options.text} is not UTF-8 text")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if len(tokens) < 10 * CONTEXT:
        sys.exit(f"The text has {len(tokens)} tokens, but needs {10 * CONTEXT}")
    windows = tokens.to(DEVICE).unfold(0, CONTEXT, CONTEXT)
    # The text's end is never trained on.
    held = min(len(windows) // 10, 32)
    training, held_out = windows[:-held], windows[-held:]

    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(torch_blockops.patch(model, fused_loss=True), adapter)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-4)
    before = mean_loss(model, held_out)
    model.train()
    for _ in tqdm(range(options.steps), unit="step"):
        ids = training[torch.randint(len(training), (BATCH,))]
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = mean_loss(model, held_out)
    model.save_pretrained(options.out)
    print(f"The loss on held-out text went from {before:.3f} to {after:.3f}. The adapter is in {options.out}.")
    return before, after


if __name__ == "__main__":
    main(sys.argv[1:])
