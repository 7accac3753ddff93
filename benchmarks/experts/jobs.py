"""Compiles, checks and times, in processes of their own."""

import contextlib
import copy
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_blockops
from benchmarks import generate, timing
from benchmarks.checks import check_floats
from benchmarks.contender import describe
from benchmarks.experts.contenders import CONTENDERS, Layer, Tokens, applies, decoded
from benchmarks.experts.models import Mixture, random_experts, random_model, stock_experts
from benchmarks.workers import Job, Steps, Trying

# A call takes the next layer and the next routing, so that it finds nothing in L2.
_LAYERS, _ROUTINGS = 8, 16
# The least share of a layer's experts that a prompt must reach.
_LEAST_SPREAD = 0.5
# Both operands of three products are rounded to E4M3, each by 2.7%.
_FP8_ERROR = 0.1


class Record(NamedTuple):
    """A value of the JSON file, and the keys that lead to it."""

    keys: tuple[str, ...]
    value: Any


def failure(name: str, reason: str) -> Record:
    return Record(("failures", name), reason)


def random_tokens(count: int, hidden: int, experts: int, top_k: int, device: str) -> Tokens:
    """All experts are equally likely, and no logits tie."""
    ranks = torch.rand(count, experts, device=device).argsort(-1)
    logits = torch.linspace(-2, 2, experts, device=device).bfloat16()[ranks]
    best, indices = logits.topk(top_k)
    return Tokens(torch.randn(count, hidden, dtype=torch.bfloat16, device=device), logits, indices, best.softmax(-1))


def _bytes_per_microsecond() -> float:
    words = torch.ones(2**29, device="cuda")
    return words.nbytes / timing.gpu_microseconds({"read": torch.sum}, [(words,)])["read"]


@dataclass
class LayerJob(Job):
    model: str
    mixture: Mixture
    contenders: Sequence[str]
    tokens: Sequence[int]
    measures: bool = True
    device: str = "cuda"

    def __post_init__(self) -> None:
        self.name = f"{' '.join(self.contenders)}, {self.model}, {' '.join(map(str, self.tokens))} tokens"

    def _tokens(self, count: int) -> Tokens:
        sizes = self.mixture.settings["hidden_size"], self._experts.num_experts
        return random_tokens(count, *sizes, self.mixture.settings["num_experts_per_tok"], self.device)

    def _counts(self, contender: str) -> list[int]:
        return [count for count in self.tokens if applies(contender, self.mixture.format, count)]

    def prepare(self) -> Steps:
        torch.set_grad_enabled(False)
        self._experts = random_experts(stock_experts(self.mixture), self.mixture.format, self.device)
        for name in self.contenders:
            yield Trying(self.model, name)
            # A peer may raise anything. Timing it raises that again, and reports it.
            with contextlib.suppress(Exception):
                layer = CONTENDERS[name](self._experts)
                for count in self._counts(name)[: 1 if name.startswith("stock") else None]:
                    layer(self._tokens(count)).sum().item()
                del layer
        torch.cuda.empty_cache()

    def measure(self) -> Steps:
        if not self.measures:
            return
        exact = decoded(self._experts, "eager").float()
        for name in self.contenders:
            yield Trying(self.model, name)
            try:
                yield from self._timed(name, exact)
            except Exception as error:
                yield failure(f"{name}, {self.model}, {self.tokens} tokens", describe(error))
        del exact, self._experts
        torch.cuda.empty_cache()

    def check(self, layer: Layer, count: int, exact: Any, *tolerance: float) -> None:
        tokens = self._tokens(count)
        expected = exact(tokens.x.float(), tokens.indices, tokens.weights.float()).bfloat16()
        check_floats([layer(tokens)], [expected], *tolerance)

    def _timed(self, name: str, exact: Any) -> Iterator[Record]:
        first = CONTENDERS[name](self._experts)
        layers = [first, *(copy.deepcopy(first) for _ in range(_LAYERS - 1))]
        for count in self._counts(name):
            self.check(first, count, exact, *[_FP8_ERROR] * name.endswith("+fp8"))
            routings, keys = [self._tokens(count) for _ in range(_ROUTINGS)], ("layer", self.model, str(count))
            sets = [(layers[at % _LAYERS], tokens) for at, tokens in enumerate(routings)]
            # A first call plans, and a graph should hold the launches that later calls repeat.
            for layer, tokens in sets:
                layer(tokens)
            times = timing.gpu_microseconds({name: lambda layer, tokens: layer(tokens)}, sets, rounds=5)
            yield Record((*keys, name), round(times[name], 2))
            if name == "ours":
                yield from (Record((*keys, key), round(value, 2)) for key, value in self._bounds(routings).items())

    def _bounds(self, routings: Sequence[Tokens]) -> dict[str, float]:
        chosen = statistics.mean(len(each.indices.unique()) for each in routings)
        size = sum(each.nbytes for each in self._experts.state_dict().values()) / self._experts.num_experts
        top_k, sets = routings[0].indices.shape[1], [(each.logits,) for each in routings]
        alone = timing.gpu_microseconds({"routing": lambda logits: torch_blockops.route_tokens(logits, top_k)}, sets)
        return {"experts chosen": chosen, "read": chosen * size / _bytes_per_microsecond(), **alone}


class _Bench(generate.Bench):
    def __init__(self, setting: generate.Setting, model: Any) -> None:
        self.setting, self.stock, self._models = setting, model, {"experts": torch_blockops.patch(model)}


def routing_spread(model: Any, ids: Tensor) -> float:
    """The least share of a layer's experts that these tokens reach."""
    shares: list[float] = []

    def note(experts: Any, args: Sequence[Tensor]) -> None:
        shares.append(len(args[1].unique()) / experts.num_experts)

    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.mlp.experts.register_forward_pre_hook(note))
        model(ids, logits_to_keep=1, use_cache=False)
    return min(shares)


@dataclass
class GenerateJob(Job):
    model: str
    mixture: Mixture
    profiles: bool = False
    setting: generate.Setting = field(default_factory=generate.Setting)

    def __post_init__(self) -> None:
        self.name = f"ours, {self.model}, generate"
        self.setting.layers = self.mixture.settings["num_hidden_layers"]

    def prepare(self) -> Steps:
        yield Trying(self.model, "generate")
        torch.set_grad_enabled(False)
        self._bench = _Bench(self.setting, random_model(self.mixture, self.setting.device))
        self._bench.stock.generate(**self._bench.inputs(self.setting.prompt), max_new_tokens=self.setting.tokens)

    def measure(self) -> Steps:
        bench, model, keys = self._bench, self._bench.stock, ("generate", self.model)
        inputs = bench.inputs(self.setting.prompt)
        sizes = {name: each.nbytes for name, each in model.state_dict().items()}
        yield Record((*keys, "weights_gigabytes"), sum(sizes.values()) / 1e9)
        share = self.mixture.settings["num_experts_per_tok"] / model.model.layers[0].mlp.experts.num_experts
        read = sum(size * (share if ".experts." in name else 1) for name, size in sizes.items() if "embed" not in name)
        yield Record((*keys, "gigabytes_a_token"), read / 1e9)
        yield Record((*keys, "routing_spread"), spread := routing_spread(model, inputs["input_ids"]))
        if spread < _LEAST_SPREAD:
            yield failure(self.name, f"the prompt reaches only {spread:.0%} of a layer's experts")
        try:
            row = bench.decode(model, inputs, self.setting.tokens, rounds=3)
            yield from (Record((*keys, name), row[name]) for name in ("tokens_per_second", "step_ms"))
        except SystemExit as wrong:
            yield failure(self.name, str(wrong))
        if self.profiles:
            generate.profile(bench, "experts", 1, self.setting.prompt)
