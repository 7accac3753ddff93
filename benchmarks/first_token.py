"""Times a long prompt's first token in patched models of LLaMA-3-8B's sizes: bf16, and 4-bit with FP8 activations.

python -m benchmarks.first_token --out FILE.json
"""

import argparse
import collections
import functools
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_blockops
from benchmarks.generate import Setting, build, seconds, sharing_tensors

_QUICKEST_RULES = {"nvfp4": "max", "mxfp4": "floor"}
# Of 4-bit weights, after a layer and in the logits. Unrelated outputs would have 1.41.
_MOST_ERRORS = 0.4, 1.2
# Two roundings to E4M3 have about 0.4 of the error of one to E2M1.
_MOST_SHARE = 0.6


def models_of(setting: Setting, formats: list[str]) -> dict[str, Any]:
    models = {"bf16": torch_blockops.patch(build(setting))}
    for format in formats:
        model = torch_blockops.quantize(sharing_tensors(models["bf16"]), format, scale_rule=_QUICKEST_RULES[format])
        models[format] = model
        models[f"{format} x fp8"] = torch_blockops.quantize(sharing_tensors(model), format, activations="fp8")
    return models


def outputs(model: Any, ids: Tensor) -> list[Tensor]:
    """Those of the first layer, and the last logits."""
    found: list[Tensor] = []
    with model.model.layers[0].register_forward_hook(lambda layer, args, y: found.append(y.float())):
        logits = model(ids, logits_to_keep=64, use_cache=False).logits
    return [*found, logits.float()]


def errors(models: dict[str, Any], ids: Tensor) -> dict[str, list[float]]:
    """What each step adds. FP8 activations must change the outputs, and by less than four bits for the weights did."""
    results, found = {name: outputs(model, ids) for name, model in models.items()}, {"bf16": [0.0, 0.0]}
    for name in list(models)[1:]:
        format, _, activations = name.partition(" x ")
        pairs = zip(results[name], results[format if activations else "bf16"], strict=True)
        first, last = found[name] = [((after - before).norm() / before.norm()).item() for after, before in pairs]
        most = (_MOST_SHARE * found[format][0], found[format][1]) if activations else _MOST_ERRORS
        if not (0 < first < most[0] and 0 < last < most[1]):
            raise SystemExit(f"The outputs of {name} are wrong: the errors are {found}.")
    return found


@torch.no_grad()
def measure(models: dict[str, Any], ids: Tensor, rounds: int) -> dict[str, dict[str, float]]:
    added, times = errors(models, ids), collections.defaultdict(list)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 1}
    for _ in range(1 + rounds):
        for name, model in models.items():
            times[name].append(seconds(functools.partial(model.generate, **inputs)))
    ms = {name: statistics.median(each[1:]) * 1e3 for name, each in times.items()}
    return {name: {"ms": ms[name], "over_bf16": ms["bf16"] / ms[name], "error": added[name][1]} for name in models}


def profile(model: Any, ids: Tensor) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)
    for kernel in sorted(profiler.key_averages(), key=lambda each: -each.device_time_total)[:10]:
        print(f"{kernel.count:6} {kernel.device_time_total / 1e3:8.2f} ms  {kernel.key[:90]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=list(_QUICKEST_RULES), default=["nvfp4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096])
    parser.add_argument("--layers", type=int, default=Setting.layers)
    parser.add_argument("--profile", action="store_true", help="print the kernels of the last model's last prompt")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        parser.error("this benchmark needs a Hopper GPU")
    models, results = models_of(Setting(layers=options.layers), options.formats), {}
    print(card := torch.cuda.get_device_name(), f"and {options.layers} layers")
    for tokens in options.tokens:
        ids = torch.randint(models["bf16"].config.vocab_size, (1, tokens), device="cuda")
        results[tokens] = measure(models, ids, rounds=5)
        for name, row in results[tokens].items():
            print(f"{tokens:6} {name:12}", "  ".join(f"{key} {value:.4g}" for key, value in row.items()), flush=True)
    if options.out is not None:
        options.out.write_text(json.dumps({"device": card, "layers": options.layers, "rows": results}, indent=1) + "\n")
    if options.profile:
        profile(list(models.values())[-1], ids)


if __name__ == "__main__":
    main()
