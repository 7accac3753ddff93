"""Times `generate` in NVFP4 on random models of other families' sizes, each beside a plain read of its bytes.

python -m benchmarks.families --models Qwen3.5-9B --profile
"""

import argparse
import gc
from typing import Any

import torch

import torch_blockops
from benchmarks import generate

_SIZE_NAMES = (
    *("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)


def _sizes(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(_SIZE_NAMES, sizes, strict=True)), **others}


_LINEAR_HEADS = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MODELS = {
    "Qwen3.5-9B": _sizes("qwen3_5_text", 32, 248320, 4096, 12288, 16, 4, 256, **_LINEAR_HEADS),
    "Qwen3-8B": _sizes("qwen3", 36, 151936, 4096, 12288, 32, 8, 128),
    "Gemma-3-12B": _sizes("gemma3_text", 48, 262208, 3840, 15360, 16, 8, 256, sliding_window=1024),
    "Phi-4": _sizes("phi3", 40, 100352, 5120, 17920, 40, 10, 128, pad_token_id=0),
}
_READS = 20


class Bench(generate.Bench):
    def __init__(self, setting: generate.Setting) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(**setting.sizes | {"num_hidden_layers": setting.layers, "eos_token_id": None})
        torch.manual_seed(0)
        with torch.device(setting.device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        self.setting, self.stock = (
            setting,
            torch_blockops.quantize(torch_blockops.patch(model), "nvfp4", scale_rule="max"),
        )

    def model(self, form: str) -> Any:
        return self.stock

    def step_bytes(self) -> int:
        """The weights but for the embedding, and the caches halfway through the answer."""
        setting, config = self.setting, self.stock.config
        size = sum(each.nbytes for name, each in self.stock.state_dict().items() if "embed" not in name)
        keys = setting.prompt + setting.tokens // 2
        for kind in getattr(config, "layer_types", None) or ["full_attention"] * setting.layers:
            if kind == "linear_attention":
                size += 4 * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
            else:
                seen = min(keys, config.sliding_window) if kind == "sliding_attention" else keys
                size += 4 * config.num_key_value_heads * config.head_dim * seen
        return size

    def row(self, rounds: int) -> generate.Row:
        row = self.decode(self.stock, self.inputs(self.setting.prompt), self.setting.tokens, rounds)
        words = torch.ones(self.step_bytes() // 4, device=self.setting.device)
        read_ms = min(generate.seconds(lambda: [words.sum() for _ in range(_READS)]) for _ in range(3)) * 1e3 / _READS
        return row | {"gigabytes": words.nbytes / 1e9, "read_ms": read_ms, "share_of_read": read_ms / row["step_ms"]}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="default: all")
    parser.add_argument("--layers", type=int, help="default: each model's own number")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="print the kernels of a step")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(torch.cuda.get_device_name())
    for name in options.models:
        setting = generate.Setting(layers=options.layers or MODELS[name]["num_hidden_layers"], sizes=MODELS[name])
        row = (bench := Bench(setting)).row(options.rounds)
        print(
            f"{name}, {setting.layers} layers:", "  ".join(f"{k} {value:.4g}" for k, value in row.items()), flush=True
        )
        if options.profile:
            generate.profile(bench, "nvfp4", 1, setting.prompt)
        del bench
        gc.collect()


if __name__ == "__main__":
    main()
