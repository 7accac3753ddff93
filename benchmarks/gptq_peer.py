"""Write a model in NVFP4A16 with llm-compressor's GPTQ, given the tokens that `blockops quantize` would calibrate on.

llm-compressor pins its own `transformers` and `compressed-tensors`, so install it in an environment of its own.
"""

import argparse
from pathlib import Path

import torch
from llmcompressor import oneshot  # type: ignore[import-not-found]
from llmcompressor.modifiers.gptq import GPTQModifier  # type: ignore[import-not-found]
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_blockops.calibration.text import read_documents, token_batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--calibrate", type=Path, required=True)
    parser.add_argument("--calibration-tokens", type=int, required=True)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batches = token_batches(read_documents(options.calibrate), tokenizer, options.calibration_tokens, 2048)
    samples = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in batches]
    model = AutoModelForCausalLM.from_pretrained(options.model)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=torch.utils.data.DataLoader(samples, batch_size=None),  # type: ignore[arg-type]
        recipe=GPTQModifier(targets="Linear", scheme="NVFP4A16", ignore=["lm_head"]),
    )
    model.save_pretrained(options.out, save_compressed=True)


if __name__ == "__main__":
    main()
