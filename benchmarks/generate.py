"""Times `generate` itself on a random model of LLaMA-3-8B's sizes, beside stock `transformers` and a plain read.

python -m benchmarks.generate --out FILE.json
"""

import argparse
import collections
import copy
import json
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_blockops

# bf16 comes before anything is quantized, so its first call includes importing the DSL.
CASES = "stock", "bf16", "nvfp4", "mxfp4", "fp8", "top_p", "longer_prompt", "prefill", "batch"
SIZES = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
}
TOP_P = 0.9
# How far below the likeliest a greedy token may be on average, in deviations of the logits. A random one is 4 below.
_MOST_REGRET = 0.5
_READS = 20

Row = dict[str, Any]


@dataclass
class Setting:
    layers: int = 32
    prompt: int = 512
    tokens: int = 256
    # The eager loops take 20 to 40 ms a token.
    eager_tokens: int = 16
    batch: int = 16
    batch_keys: int = 2048
    device: str = "cuda"
    sizes: dict[str, Any] = field(default_factory=lambda: SIZES)


def seconds(work: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], Any], rounds: int) -> float:
    return statistics.median(seconds(work) for _ in range(rounds))


def build(setting: Setting) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**setting.sizes, num_hidden_layers=setting.layers, eos_token_id=None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=setting.device).requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(setting.device)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.normal_(*((1, 0.1) if weight.ndim == 1 else (0, weight.shape[1] ** -0.5)))
    return model.eval()


def sharing_tensors(model: Any) -> Any:
    return copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})


def check(model: Any, ids: Tensor, new_tokens: int, top_p: float | None) -> None:
    """Run the whole text through the plain forward, which shares no code with the loop, and judge each choice."""
    ids = ids[-2:]
    logits = model(ids[:, :-1], logits_to_keep=new_tokens, use_cache=False).logits.float()
    chosen = logits.gather(-1, ids[:, -new_tokens:, None])
    if top_p is None:
        error, most = ((logits.amax(-1, keepdim=True) - chosen) / logits.std(-1, keepdim=True)).mean(), _MOST_REGRET
    else:
        # The share of the likelier tokens is uniform from 0 to top_p.
        above = (logits.softmax(-1) * (logits > chosen)).sum(-1)
        error, most = (above.mean() - top_p / 2).abs(), 1.2 * new_tokens**-0.5
    if not error <= most:
        raise SystemExit(f"The generated tokens are wrong: their error is {error:.3f}, and may be {most:.3f}.")


class FirstToken:
    """A streamer that notes the time. Its first piece is the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = [time.perf_counter()]

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.seconds = self.times[2] - self.times[0]


class Bench:
    def __init__(self, setting: Setting) -> None:
        self.setting, self.stock = setting, build(setting)
        self._models: dict[str, Any] = {}

    def model(self, form: str) -> Any:
        if form not in self._models:
            model = self._models[form] = torch_blockops.patch(sharing_tensors(self.stock))
            if form == "nvfp4":
                torch_blockops.quantize(model, form, scale_rule="max")
            elif form != "bf16":
                torch_blockops.quantize(model, form)
        return self._models[form]

    def with_stock_loop(self, form: str) -> Any:
        return torch_blockops.patch(sharing_tensors(self.model(form)), generate=False)

    def inputs(self, length: int, batch: int = 1) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(1)
        ids = torch.randint(self.stock.config.vocab_size, (batch, length), generator=generator).to(self.setting.device)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def decode(self, model: Any, inputs: dict[str, Tensor], tokens: int, rounds: int = 5, **options: Any) -> Row:
        """A step's time is that of a whole call less that of a call for one token."""
        results: list[Tensor] = []

        def call(count: int = tokens) -> None:
            results.append(model.generate(**inputs, max_new_tokens=count, **options))

        first, whole = seconds(call), median_seconds(call, rounds)
        check(model, results[-1], tokens, options.get("top_p"))
        step = (whole - median_seconds(lambda: call(1), rounds)) / (tokens - 1)
        speed = len(results[0]) / step
        return {"tokens_per_second": speed, "step_ms": step * 1e3, "first_call_extra_seconds": first - whole}

    def against_read(self, form: str, prompt: int, batch: int = 1, rounds: int = 5) -> Row:
        set_up = seconds(lambda: self.model(form))
        model, tokens = self.model(form), self.setting.tokens
        row, config = self.decode(model, self.inputs(prompt, batch), tokens, rounds), model.config
        cache = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * (prompt + tokens // 2)
        size = batch * cache + sum(each.nbytes for name, each in model.state_dict().items() if "embed" not in name)
        words = torch.ones(size // 4, device=self.setting.device)
        # Many in a row, so that the wait for the first launch does not count against the read.
        read_ms = min(seconds(lambda: [words.sum() for _ in range(_READS)]) for _ in range(3)) * 1e3 / _READS
        read = {"gigabytes": size / 1e9, "read_ms": read_ms, "share_of_read": read_ms / row["step_ms"]}
        return row | read | {"set_up_seconds": set_up}

    def rows(self, case: str) -> Iterator[tuple[str, Row]]:
        setting = self.setting
        inputs = self.inputs(setting.prompt)
        if case == "stock":
            yield "bf16, stock eager", self.decode(self.stock, inputs, setting.eager_tokens, rounds=1)
        elif case == "compiled":
            static = {"cache_implementation": "static", "max_cache_len": setting.prompt + setting.tokens}
            yield "bf16, stock compiled", self.decode(sharing_tensors(self.stock), inputs, setting.tokens, 2, **static)
        elif case in ("nvfp4", "bf16"):
            yield f"{case}, batch 1", self.against_read(case, setting.prompt)
            yield f"{case}, generate=False", self.decode(self.with_stock_loop(case), inputs, setting.eager_tokens, 1)
        elif case in ("mxfp4", "fp8"):
            yield f"{case}, batch 1", self.against_read(case, setting.prompt)
        elif case == "top_p":
            greedy = self.decode(self.model("nvfp4"), inputs, setting.tokens)["step_ms"]
            row = self.decode(self.model("nvfp4"), inputs, setting.tokens, do_sample=True, top_p=TOP_P, top_k=0)
            yield "nvfp4, top-p", row | {"over_greedy": row["step_ms"] / greedy}
        elif case == "longer_prompt":
            yield "nvfp4, a longer prompt", self.longer_prompt()
        elif case == "prefill":
            yield from ((f"{form}, first token", self.first_token(form)) for form in ("nvfp4", "bf16"))
        elif case == "batch":
            prompt = setting.batch_keys - setting.tokens // 2
            name = f"nvfp4, batch {setting.batch}, {setting.batch_keys} keys"
            yield name, self.against_read("nvfp4", prompt, setting.batch, rounds=3)

    def longer_prompt(self) -> Row:
        """The extra time of the first call at three times the length: in the stock prefill, and then in the loop."""
        model, short, long = self.model("nvfp4"), self.inputs(self.setting.prompt), self.inputs(3 * self.setting.prompt)
        model.generate(**short, max_new_tokens=self.setting.eager_tokens)

        def extra(tokens: int) -> float:
            first, second = (seconds(lambda: model.generate(**long, max_new_tokens=tokens)) for _ in range(2))
            return first - second

        return {"prefill_extra_seconds": extra(1), "loop_extra_seconds": extra(self.setting.eager_tokens)}

    def first_token(self, form: str) -> Row:
        models = {"ms": self.model(form), "generate_false_ms": self.with_stock_loop(form)}
        inputs, times = self.inputs(self.setting.prompt), collections.defaultdict(list)
        for _ in range(9):
            for name, model in models.items():
                model.generate(**inputs, max_new_tokens=2, streamer=(streamer := FirstToken()))
                times[name].append(streamer.seconds * 1e3)
        return {name: statistics.median(each) for name, each in times.items()}


def profile(bench: Bench, form: str, batch: int, prompt: int) -> None:
    """Print one replayed step: the GPU's work between two copies of tokens to the host."""
    model, inputs = bench.model(form), bench.inputs(prompt, batch)
    model.generate(**inputs, max_new_tokens=12)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        model.generate(**inputs, max_new_tokens=12)
    on_gpu = (each for each in profiler.events() if each.device_type == torch.autograd.DeviceType.CUDA)
    events = sorted((each.time_range.start, each.time_range.end, each.name) for each in on_gpu)
    copies = [at for at, (_, _, name) in enumerate(events) if "DtoH" in name]
    origin, step = events[copies[-4]][1], events[copies[-4] + 1 : copies[-3] + 1]
    print(f"\nA step of {form}, batch {batch}: {len(step)} launches in {step[-1][1] - origin:.1f} us")
    print(f"{'start':>9} {'duration':>9} {'gap':>7} {'adds':>7}  (in us; a kernel adds what it moves the end by)")
    shown, end = 4 + 2 * len(step) // bench.setting.layers, origin
    totals: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0, 0])
    for at, (start, stop, name) in enumerate(step):
        added = max(stop - end, 0)
        if at < shown or at >= len(step) - 12:
            print(f"{start - origin:9.1f} {stop - start:9.1f} {start - end:7.1f} {added:7.1f}  {name[:90]}")
        elif at == shown:
            print(f"{'...':>9}")
        totals[name] = [sum(each) for each in zip(totals[name], (1, stop - start, added), strict=True)]
        end += added
    print(f"{'count':>9} {'duration':>9} {'adds':>15}")
    for name, (count, duration, added) in sorted(totals.items(), key=lambda item: -item[1][2]):
        print(f"{count:9.0f} {duration:9.1f} {added:15.1f}  {name[:90]}", flush=True)


@torch.no_grad()
def measure(bench: Bench, cases: list[str], out: Path | None) -> dict[str, Row]:
    import transformers

    card = torch.cuda.get_device_name() if bench.setting.device == "cuda" else "CPU"
    about = {"device": card, "torch": torch.__version__, "transformers": transformers.__version__}
    print(", ".join(f"{name} {value}" for name, value in about.items()), f"and {bench.setting.layers} layers")
    rows: dict[str, Row] = {}
    for case in cases:
        for name, row in bench.rows(case):
            rows[name] = row
            print(f"{name:28}", "  ".join(f"{key} {value:.4g}" for key, value in row.items()), flush=True)
            if out is not None:
                out.write_text(json.dumps(about | {"setting": vars(bench.setting), "rows": rows}, indent=1) + "\n")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES, help="default: all")
    parser.add_argument("--layers", type=int, default=Setting.layers)
    parser.add_argument("--compiled", action="store_true", help="also compile the stock model, which takes a minute")
    parser.add_argument("--profile", action="store_true", help="print a step's kernels for each format and for batch")
    parser.add_argument("--out", type=Path, metavar="FILE.json")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    bench = Bench(setting := Setting(layers=options.layers))
    measure(bench, [*options.cases, *["compiled"] * options.compiled], options.out)
    if options.profile:
        steps = {form: (form, 1, setting.prompt) for form in ("nvfp4", "mxfp4", "fp8", "bf16")}
        steps["batch"] = "nvfp4", setting.batch, setting.batch_keys
        for case in [each for each in options.cases if each in steps] or ["nvfp4"]:
            profile(bench, *steps[case])


if __name__ == "__main__":
    main()
