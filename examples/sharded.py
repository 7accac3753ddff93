"""Generate with a four-bit model that is split across processes. Each needs a GPU, unless there is none.

torchrun --standalone --nproc-per-node 3 examples/sharded.py
torchrun --standalone --nproc-per-node 2 examples/sharded.py my-nvfp4-folder --quantize none
"""

import argparse
import os
import sys

import torch.distributed as dist
from transformers import AutoTokenizer
from transformers.distributed import DistributedConfig

import torch_blockops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--quantize", default="nvfp4", choices=["nvfp4", "mxfp4", "fp8", "none"])
    parser.add_argument("--prompt", default="The sky is blue because")
    options = parser.parse_args()
    if (processes := int(os.environ.get("WORLD_SIZE", 1))) < 2:
        parser.error("start it with torchrun, in a number of processes that divides the model's key heads")

    try:
        model = torch_blockops.load(
            options.model,
            quantize=None if options.quantize == "none" else options.quantize,
            distributed_config=DistributedConfig(tp_size=processes),
        )
        tokenizer = AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")
    prompt = tokenizer(options.prompt, return_token_type_ids=False, return_tensors="pt").to(model.device)
    # Every process takes each step, and must choose the same token.
    tokens = torch_blockops.patch(model).generate(**prompt, max_new_tokens=24, do_sample=False)
    if dist.get_rank() == 0:
        print(tokenizer.decode(tokens[0], skip_special_tokens=True))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
