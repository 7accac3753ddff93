"""Results as Markdown, and as a summary that fits a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from benchmarks.results import (
    OURS,
    OpTiming,
    Results,
    Setting,
    by_group,
    layer_times,
    settings_of,
    title,
)

_SUMMARY_CHARACTERS = 8900
_SUMMARY_FAILURES, _FAILURE_CHARACTERS = 10, 300
_METHOD = """\
bf16 at LLaMA-3-8B's sizes. Times are GPU microseconds a call: medians of CUDA-graph replays over inputs and outputs
that rotate through several times the L2 cache. "Copy" moves the same number of bytes, read plus written, and "of copy"
is its time over ours. "Speedup" is the best peer's time over ours. A peer marked "in place" overwrites its inputs, and
counts against both forms of our op. A case that names a width keeps the number of elements."""
_INFERENCE_CASES = """\
Scales are in the row layout unless a case says otherwise; the fused FP8 ops write column scales.
Block-scaled cases have blocks of 32 unless they name a size. The 128x128, transposed and dual cases round their rows up
to a multiple of 128. `quantize_nvfp4:mse` meets the peers' plain NVFP4. `fp8_linear` multiplies by a 4096 x 4096 weight
in cuBLAS."""
_OTHER_CASES = """\
The vision cases name their shape, and `lp_normalize` runs along their channels. p is 2 unless a case says otherwise.
`l2_normalize_faithful` must have the right bits, and its peers need not. A peer's backward gets what its forward
would have saved, such as a norm's scale or RoPE's tables, where ours computes it again."""
_DECODING_CASES = """\
A `decode_attention` case is named for its batch and its keys. It has 32 query heads and 8 key heads of 128 unless it
names another size, and 16 query heads of 256. Ours also applies RoPE and writes the cache, which SDPA's flash and cuDNN
kernels get done untimed. "Folded heads" passes a group's heads as more queries of one head.

`decode_gated_delta` has Qwen3.5-9B's 16 key heads and 32 value heads of 128, and each token is of another sequence.

The `fused_linear` cases are a layer's four launches: qkv and gate-up begin with the norm, gate-up ends with SwiGLU, and
out and down add the residual. "Unfused" runs our `rms_norm`, one `nvfp4_linear` or `F.linear` for each weight, and our
`swiglu` or an add. "cuBLAS bf16" does so with the weights joined and in bf16, and adds the residual in place.

`sample_tokens` chooses among 128256 logits with a temperature of 0.6, a top-p of 0.9 and, where named, a top-k of 50.
Our time includes drawing the noise. The peer is the logits warpers of `transformers`, then `torch.multinomial`."""
_WHOLE_MODEL_METHOD = """\
`model_nvfp4_decode` is a `LlamaForCausalLM` of LLaMA-3-8B's sizes with random weights, a bf16 head and a batch of 1.
Each form has a process of its own, and they are timed one after another, as wall-clock medians of 15 rounds.
Its logits must be within 0.2 of their norm from those of the eager model with the same, decoded, weights."""
_MODEL_METHOD = """\
The model is a bf16 `LlamaForCausalLM` of LLaMA-3-8B's sizes, with 8 layers, random weights and a batch of 1. Times are
wall-clock medians of 15 rounds in which the contenders take turns. Logits and gradients are checked first: each must be
within 1.5 times the stock model's distance from an fp32 run, and FP8's logits within 0.4 of their norm. Compile time is
one sample, and ours includes importing the CuTe DSL and compiling our kernels."""
# By how the labels of a layer's four cases begin.
_LAYERS = {
    "fused_linear:nvfp4": "A layer's four launches with NVFP4 weights, summed",
    "fused_linear:bf16": "A layer's four launches with bf16 weights, summed",
}


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    own_notes = {"inference": _INFERENCE_CASES, "decoding": _DECODING_CASES}
    cases = dict.fromkeys(own_notes.get(timing.group, _OTHER_CASES) for timing in results.ops)
    notes = [_METHOD, *cases] if cases else []
    models = [name for name in results.wall if name.startswith("model_")]
    notes += dict.fromkeys(_WHOLE_MODEL_METHOD if name == "model_nvfp4_decode" else _MODEL_METHOD for name in models)
    lines = ["\n\n".join([f"# Benchmarks on {results.card}", f"{versions}.", *notes]), *_layer_tables(results)]
    for group, timings in by_group(results.ops).items():
        for setting in settings_of(timings):
            lines += ["", f"## {group.capitalize()}, {title(setting)}", ""]
            lines += table(
                ["Op", "Ours", "Copy", "Of copy", "Speedup", "Peers, fastest first", "Scratch bytes"],
                (_markdown_row(timing) for timing in timings if timing.setting == setting),
            )
    lists = {"Error of the scale search": _error_lines, "By the wall clock": _wall_lines, "Not timed": _failure_lines}
    for heading, lines_of in lists.items():
        if items := lines_of(results):
            lines += ["", f"## {heading}", "", *(f"- {item}" for item in items)]
    return "\n".join(lines) + "\n"


def summary(results: Results) -> str:
    heading = f"{results.card}, {results.seconds:.0f} s"
    failures = _failure_lines(results)
    lines = _wall_lines(results) + [line[:_FAILURE_CHARACTERS] for line in failures[:_SUMMARY_FAILURES]]
    if len(failures) > _SUMMARY_FAILURES:
        lines.append(f"{len(failures) - _SUMMARY_FAILURES} more failures are in results.md")
    groups = by_group(results.ops)
    tables, lines = (
        [line for group in groups.items() for line in _summary_table(*group)],
        _layer_tables(results) + lines,
    )
    legend = ["Our microseconds, share of copy, speedup over the best peer, that peer (* in place)"] if tables else []
    whole = "\n".join([heading, *legend, *tables, *lines])
    return whole if len(whole) <= _SUMMARY_CHARACTERS else "\n".join([heading, "The times are in results.md", *lines])


def _layer_tables(results: Results) -> list[str]:
    lines = []
    for prefix, heading in _LAYERS.items():
        if layers := layer_times(results.ops, prefix):
            lines += ["", f"## {heading}", "", *_layer_table(layers)]
    return lines


def _layer_table(layers: dict[Setting, dict[str, float]]) -> list[str]:
    everyone = list(dict.fromkeys(who for times in layers.values() for who in times))
    peers = [who for who in everyone if who not in (OURS, "copy")]

    def row(tokens: Setting, times: dict[str, float]) -> list[str]:
        speedups = (times[peer] / times[OURS] if {peer, OURS} <= times.keys() else None for peer in peers)
        cells = [_microseconds(times.get(who)) for who in everyone]
        return [str(tokens), *cells, *(_number(each, ".2f", "x") for each in speedups)]

    header = ["Tokens", *everyone, *(f"Over {peer}" for peer in peers)]
    return table(header, (row(*each) for each in layers.items()))


def _summary_table(group: str, timings: list[OpTiming]) -> list[str]:
    settings = settings_of(timings)
    rows: dict[str, dict[Setting, str]] = defaultdict(dict, {group: {each: f"{title(each):^27}" for each in settings}})
    for timing in timings:
        rows[timing.label][timing.setting] = _summary_cell(timing)
    width = max(map(len, rows))
    return [
        f"{label:{width}}" + "".join(f" |{row.get(setting, ''):27}" for setting in settings).rstrip()
        for label, row in rows.items()
    ]


def _number(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def _microseconds(value: float | None) -> str:
    return _number(value, ".2f" if value is not None and value < 10 else ".1f")


def _duration(microseconds: float) -> str:
    return f"{microseconds / 1e6:.1f} s" if microseconds >= 1e6 else f"{microseconds:.1f} us"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def _markdown_row(timing: OpTiming) -> list[str]:
    peers = sorted(timing.peers.items(), key=lambda peer: peer[1])
    return [
        f"`{timing.label}`",
        "failed" if timing.ours is None else _microseconds(timing.ours),
        _microseconds(min(timing.copies.values(), default=None)),
        _number(timing.of_copy, ".1%"),
        _number(timing.speedup, ".2f", "x"),
        ", ".join(f"{name} {_microseconds(time)}" for name, time in peers),
        _number(timing.scratch_bytes, "d"),
    ]


def _summary_cell(timing: OpTiming) -> str:
    if timing.ours is None:
        return " FAILED"
    peer = (timing.best_peer or "").split(" ")[0][:7] + "*" * (timing.best_peer in timing.in_place_peers)
    of_copy, speedup = _number(timing.of_copy, ".0%"), _number(timing.speedup, ".2f", "x")
    return f"{_microseconds(timing.ours):>6} {of_copy:>4} {speedup:>6} {peer}"


def _error_lines(results: Results) -> list[str]:
    return [
        f"`{timing.label}`, {title(timing.setting)}: {timing.squared_error:.3f} of the plain rule's squared error"
        for timing in results.ops
        if timing.squared_error is not None
    ]


def _wall_lines(results: Results) -> list[str]:
    lines = []
    for timing in results.wall.values():
        peaks = {name: f" and {peak >> 20} MiB" for name, peak in timing.peak_bytes.items()}
        times = ", ".join(f"{name} {_duration(time)}{peaks.get(name, '')}" for name, time in timing.times.items())
        lines.append(f"{timing.name}: {times}" + (f" ({timing.note})" if timing.note else ""))
    if call := results.first_call:
        lines.append(
            f"first call in a new process: {call.seconds:.2f} s "
            f"(kernels in the cache: {call.cached_kernels}, files written: {len(call.files_written)})"
        )
    return lines


def _failure_lines(results: Results) -> list[str]:
    places: dict[tuple[str, str], list[str]] = defaultdict(list)
    for timing in results.ops:
        for failure in timing.failures.items():
            places[failure].append(f"{timing.label} at {timing.setting}")
    for wall in results.wall.values():
        for failure in wall.failures.items():
            places[failure].append(wall.name)
    lost = [f"lost {job}: {reason}" for job, reason in results.lost.items()]
    return lost + [f"{who} failed: {reason} ({', '.join(where)})" for (who, reason), where in places.items()]
