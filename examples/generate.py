"""Generate text with a Hugging Face model, before and after one line of ours.

pip install ".[transformers]" && python examples/generate.py
"""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_blockops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def show(title: str, model: Any, tokenizer: Any, prompt: Any, tokens: int) -> float:
    """Print greedy text, and return its tokens a second."""
    # The first run compiles kernels and captures a graph. In the stock loop, cuDNN plans for each length.
    for _ in range(2 if DEVICE == "cuda" else 1):
        start = time.perf_counter()
        ids = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)[0, prompt.input_ids.shape[1] :].tolist()
        speed = len(ids) / (time.perf_counter() - start)
    print(f"\n{title}: {speed:.1f} tokens a second\n{tokenizer.decode(ids, skip_special_tokens=True)}")
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--quantized", action="store_true", help="open an NVFP4 or FP8 checkpoint with our own layers")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("--tokens must be positive, and --prompt not empty")

    try:
        dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        load = torch_blockops.load if options.quantized else AutoModelForCausalLM.from_pretrained
        model = load(options.model, dtype=dtype).to(DEVICE)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    else:
        prompt = tokenizer(options.prompt, return_token_type_ids=False, return_tensors="pt")

    print(f"On {torch.cuda.get_device_name()}." if DEVICE == "cuda" else "No GPU: the ops run their slow reference.")
    before = show("Stock", model, tokenizer, prompt.to(DEVICE), options.tokens)
    try:
        torch_blockops.patch(model)
    except ValueError as error:
        sys.exit(str(error))
    after = show("Patched", model, tokenizer, prompt.to(DEVICE), options.tokens)
    print(f"\nThe patched model runs at {after / before:.2f}x the stock model's speed.")


if __name__ == "__main__":
    main()
