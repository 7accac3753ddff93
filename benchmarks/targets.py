"""The speed targets, judged from results alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from benchmarks.results import (
    CONTIGUOUS,
    CUBLAS,
    LARGE,
    MEDIUM,
    OURS,
    QUACK,
    SMALL,
    OpTiming,
    Results,
    layer_times,
    title,
)

_ROPE = {"apply_rope", "apply_rope_inplace", "apply_rope_table", "apply_rope_table_inplace"}
_STREAMING = {"rms_norm", "fused_add_rms_norm", "fused_add_rms_norm_inplace", "swiglu", "quantize_nvfp4"} | _ROPE
_FUSED = {"rms_norm_nvfp4", "fused_add_rms_norm_nvfp4", "swiglu_nvfp4", "dequantize_nvfp4"}
_FORMATS = ("fp8", "mxfp4", "mxfp8")
_QUANTIZERS = {f"quantize_{name}" for name in _FORMATS}
_OTHER_QUANTIZED = {
    *(f"{step}_{name}" for step in ("rms_norm", "fused_add_rms_norm", "swiglu", "dequantize") for name in _FORMATS),
    *("quantize_fp8_transposed", "quantize_fp8_dual", "quantize_block_scaled", "dequantize_block_scaled"),
}


@dataclass(frozen=True)
class Verdict:
    target: str
    bound: float
    values: dict[str, float | None]
    """By what was measured. None where our op failed, which is a miss."""
    relation: str = ">="

    @property
    def misses(self) -> list[str]:
        return [name for name, value in self.values.items() if value is None or not self._allows(value)]

    @property
    def worst(self) -> float | None:
        measured = [value for value in self.values.values() if value is not None]
        return (min if self.relation == ">=" else max)(measured, default=None)

    @property
    def outcome(self) -> str:
        return "not measured" if not self.values else "missed" if self.misses else "met"

    def _allows(self, value: float) -> bool:
        return {">=": value >= self.bound, "<=": value <= self.bound, "<": value < self.bound}[self.relation]


def judge(results: Results) -> list[Verdict]:
    return [
        each for group in (_inference, _embeddings_and_vision, _training, _models, _nvfp4) for each in group(results)
    ]


def _inference(results: Results) -> list[Verdict]:
    def at(tokens: int, ops: Iterable[str] | None = None) -> list[OpTiming]:
        return [t for t in ordinary if t.setting == tokens and (ops is None or t.op in ops)]

    wall = partial(_wall, results)
    timings = [t for t in results.ops if t.group == "inference"]
    widths = [t for t in timings if t.variant.startswith("width")]
    searched = [t for t in timings if t.variant == "mse"]
    # fp8_linear's time is cuBLAS's.
    ordinary = [t for t in timings if t not in widths + searched and t.op != "fp8_linear"]
    libraries = wall("host", OURS, "FlashInfer") | wall("host", OURS, "quack")
    scratch = _values(
        at(LARGE) + searched, lambda t: None if t.scratch_bytes is None else t.scratch_bytes / t.bytes_moved
    )
    return [
        Verdict(f"{LARGE} tokens: norms, RoPE, SwiGLU, quantize, of copy", 0.95, _of_copy(at(LARGE, _STREAMING))),
        Verdict(f"{LARGE} tokens: the same, over the best peer", 1 / 1.02, _speedups(at(LARGE, _STREAMING))),
        Verdict(f"{LARGE} tokens: fused NVFP4, dequantize, of copy", 0.90, _of_copy(at(LARGE, _FUSED))),
        Verdict("quantize_nvfp4 over the best peer", 4, _speedups(at(LARGE, {"quantize_nvfp4"}))),
        Verdict("fused_add_rms_norm_nvfp4 over the best peer", 2, _speedups(at(LARGE, {"fused_add_rms_norm_nvfp4"}))),
        Verdict("RoPE over the best peer", 1.1, _speedups(at(LARGE, _ROPE))),
        Verdict("rms_norm at other widths, of copy", 0.85, _of_copy(widths)),
        Verdict(f"{LARGE} tokens: FP8 and MX quantizers, of copy", 0.95, _of_copy(at(LARGE, _QUANTIZERS))),
        Verdict(
            f"{LARGE} tokens: FP8 and MX quantizers, over the best peer", 1 / 1.02, _speedups(at(LARGE, _QUANTIZERS))
        ),
        Verdict(
            f"{LARGE} tokens: other FP8, MX, block-scaled ops, of copy", 0.90, _of_copy(at(LARGE, _OTHER_QUANTIZED))
        ),
        Verdict("fused_add_rms_norm_fp8 over the best peer", 1.25, _speedups(at(LARGE, {"fused_add_rms_norm_fp8"}))),
        Verdict("swiglu_fp8 over the best peer", 1.7, _speedups(at(LARGE, {"swiglu_fp8"}))),
        Verdict("NVFP4 mse over the best peer's plain NVFP4", 1, _speedups(searched)),
        Verdict("NVFP4 mse's squared error, of max's", 0.8, _values(searched, lambda t: t.squared_error), "<="),
        Verdict(f"{SMALL} tokens: every kernel over the best peer", 1, _speedups(at(SMALL))),
        Verdict(f"{MEDIUM} tokens: every kernel over the best peer", 1, _speedups(at(MEDIUM))),
        Verdict("rms_norm host time, of F.rms_norm's", 1.5, wall("host", OURS, "F.rms_norm"), "<="),
        Verdict("rms_norm host time, of FlashInfer's and quack's", 1, libraries, "<"),
        Verdict("block prefill, eager, over the eager twin", 1.2, wall("block prefill", "twin eager", "ours eager")),
        Verdict(
            "block prefill, compiled, over the compiled twin",
            1,
            wall("block prefill", "twin compiled", "ours compiled"),
        ),
        Verdict(
            "FP8 block, compiled, over the compiled twin", 1.35, wall("block prefill", "twin compiled", "FP8 compiled")
        ),
        Verdict("block decode, eager, over the eager twin", 1.4, wall("block decode", "twin eager", "ours eager")),
        Verdict("memory beyond the outputs, of the bytes moved", 0.01, scratch, "<="),
        Verdict("cache files written by a first call", 0, _files_written(results), "<="),
    ]


def _embeddings_and_vision(results: Results) -> list[Verdict]:
    def rows(op: str) -> list[OpTiming]:
        return [t for t in timings if t.op == op and t.setting == LARGE]

    def maps(*shapes: str) -> list[OpTiming]:
        return [t for t in timings if t.variant.removesuffix("-p1") in shapes]

    timings = [t for t in results.ops if t.group in ("embeddings", "vision")]
    tiny = maps("1024x2048x7x7")
    average = [t for t in tiny if t.op == "global_avg_pool" and t.setting == CONTIGUOUS]
    return [
        Verdict("pools of 7x7 maps, of copy", 0.80, _of_copy(tiny)),
        Verdict("contiguous average of 7x7 maps over the best peer", 2.5, _speedups(average)),
        Verdict("pools of 56x56 and 2048x2048 maps, of copy", 0.85, _of_copy(maps("256x256x56x56", "8x3x2048x2048"))),
        Verdict("lp_normalize of rows, of copy", 0.95, _of_copy(rows("lp_normalize"))),
        Verdict("lp_normalize of channels, of copy", 0.70, _of_copy(maps("64x512x64x64"))),
        Verdict("l2_normalize_faithful, of copy", 0.85, _of_copy(rows("l2_normalize_faithful"))),
        Verdict("every Lp norm and pool over the best peer", 1 / 1.02, _speedups(timings)),
    ]


def _training(results: Results) -> list[Verdict]:
    def large(*labels: str) -> list[OpTiming]:
        return [t for t in results.ops if t.label in labels and t.setting == LARGE]

    def over_inductor(timing: OpTiming) -> float | None:
        times = [us for peer, us in timing.peers.items() if peer.startswith("Inductor")]
        return min(times) / timing.ours if times and timing.ours else None

    def memory(mode: str) -> dict[str, float | None]:
        peaks = results.wall["train_step"].peak_bytes if "train_step" in results.wall else {}
        ours, twin = f"ours {mode}", f"twin {mode}"
        return {f"{ours} / {twin}": peaks[ours] / peaks[twin]} if ours in peaks and twin in peaks else {}

    step = partial(_wall, results, "train_step")
    norms = large("rms_norm_backward", "rms_norm_backward:residual")
    others = large("swiglu_backward", "apply_rope_backward", "apply_rope_table_backward", "qk_norm_rope")
    others += large("geglu", "geglu_backward")
    both_ways = _values(large("qk_norm_rope:with-backward"), over_inductor)
    return [
        Verdict("RMSNorm backward, of copy", 0.90, _of_copy(norms)),
        Verdict("RMSNorm backward without a residual, over the best peer", 1.1, _speedups(large("rms_norm_backward"))),
        Verdict("SwiGLU and RoPE backward, GeGLU both ways, qk_norm_rope, of copy", 0.90, _of_copy(others)),
        Verdict(
            "SwiGLU and RoPE backward, GeGLU both ways, qk_norm_rope, over the best peer", 1 / 1.02, _speedups(others)
        ),
        Verdict("qk_norm_rope with its backward, over Inductor", 1.3, both_ways),
        Verdict("training step, eager, over the eager twin", 1.2, step("twin eager", "ours eager")),
        Verdict("training step, eager, over Liger", 1, step("Liger", "ours eager")),
        Verdict("training step, compiled, over the compiled twin", 1, step("twin compiled", "ours compiled")),
        Verdict("training step's peak, eager, of the eager twin's", 0.8, memory("eager"), "<="),
        Verdict("training step's peak, compiled, of the compiled twin's", 1, memory("compiled"), "<="),
    ]


def _models(results: Results) -> list[Verdict]:
    jobs = "prefill", "decode", "graphed_decode", "training", "compile"
    prefill, decode, graphed, training, compiling = (partial(_wall, results, f"model_{job}") for job in jobs)
    return [
        Verdict("patched decode over stock", 1.3, decode("stock", "ours patched")),
        Verdict("patched decode over Liger", 1, decode("Liger", "ours patched")),
        Verdict("patched prefill over stock", 1.15, prefill("stock", "ours patched")),
        Verdict("patched prefill over Liger", 1, prefill("Liger", "ours patched")),
        Verdict("patched training over stock", 1.15, training("stock", "ours patched")),
        Verdict("patched training over Liger", 1, training("Liger", "ours patched")),
        Verdict("backend's prefill over Inductor", 1, prefill("Inductor", "ours compiled")),
        Verdict("backend's graphed decode over Inductor", 1, graphed("Inductor", "ours compiled")),
        Verdict("backend's FP8 prefill over Inductor's bf16", 1.3, prefill("Inductor", "ours FP8")),
        Verdict("backend's compile time, of Inductor's", 1.2, compiling(OURS, "Inductor"), "<="),
    ]


def _nvfp4(results: Results) -> list[Verdict]:
    def over(peer: str, tokens: Iterable[int]) -> dict[str, float | None]:
        chosen = {title(each): layers[each] for each in tokens if peer in layers.get(each, ())}
        return {name: times[peer] / times[OURS] if OURS in times else None for name, times in chosen.items()}

    layers, few, job = layer_times(results.ops), range(1, 17), "model_nvfp4_decode"
    held = results.wall[job].peak_bytes if job in results.wall else {}
    bf16 = [size for name, size in held.items() if name.startswith("bf16")]
    memory: dict[str, float | None] = {"layers": held["ours NVFP4"] / bf16[0]} if bf16 and "ours NVFP4" in held else {}
    return [
        Verdict("a layer's NVFP4 products, 1 to 16 tokens, over cuBLAS", 2, over(CUBLAS, few)),
        Verdict("a layer's NVFP4 products, 1 to 16 tokens, over quack", 1.4, over(QUACK, few)),
        Verdict("a layer's NVFP4 products, 64 tokens, over cuBLAS", 1.3, over(CUBLAS, [64])),
        Verdict("a layer's NVFP4 products, 4096 tokens, over cuBLAS", 1 / 1.15, over(CUBLAS, [4096])),
        Verdict("NVFP4 model's decode over bf16's", 1.5, _wall(results, job, "bf16", "ours NVFP4")),
        Verdict("NVFP4 layers' memory, of bf16's", 0.3, memory, "<="),
    ]


def _wall(results: Results, name: str, numerator: str, denominator: str) -> dict[str, float | None]:
    """A contender with several entries is taken at its best."""
    times = results.wall[name].times if name in results.wall else {}
    top, bottom = ([us for who, us in times.items() if who.startswith(side)] for side in (numerator, denominator))
    return {f"{numerator} / {denominator}": min(top) / min(bottom)} if top and bottom else {}


def _values(timings: list[OpTiming], value: Callable[[OpTiming], float | None]) -> dict[str, float | None]:
    return {f"{t.label}, {title(t.setting)}": value(t) for t in timings if t.ours is None or value(t) is not None}


def _of_copy(timings: list[OpTiming]) -> dict[str, float | None]:
    return _values(timings, lambda t: t.of_copy)


def _speedups(timings: list[OpTiming]) -> dict[str, float | None]:
    return _values(timings, lambda t: t.speedup)


def _files_written(results: Results) -> dict[str, float | None]:
    call = results.first_call
    # With no kernel in the cache, writing nothing proves nothing.
    return {"rms_norm": len(call.files_written) if call.cached_kernels else None} if call else {}
