"""Single instructions that the DSL lacks, or whose exact form matters."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Float32: "f", Uint32: "r", Int32: "r", Int64: "l"}
HALVES = {cutlass.BFloat16: "bf16", cutlass.Float16: "f16"}


def registers(start: int, count: int) -> str:
    return "{" + ", ".join(f"${place}" for place in range(start, start + count)) + "}"


def several(result_type: Any, count: int, text: str, *operands: Any, in_order: bool = False, kept: int = 0) -> list:
    """An instruction with `count` results, of which the first `kept` share the first operands' registers."""
    inputs = [str(place) if place < kept else _CONSTRAINTS[type(each)] for place, each in enumerate(operands)]
    constraints = ",".join(["=" + _CONSTRAINTS[result_type]] * count + inputs)
    values, each = [operand.ir_value() for operand in operands], result_type.mlir_type
    whole = each if count == 1 else llvm.StructType.get_literal([each] * count)
    result = llvm.inline_asm(whole, values, text, constraints, has_side_effects=in_order)
    return [result_type(result if count == 1 else llvm.extractvalue(each, result, [place])) for place in range(count)]


def effect(text: str, *operands: Any) -> None:
    constraints = ",".join(_CONSTRAINTS[type(operand)] for operand in operands)
    llvm.inline_asm(None, [operand.ir_value() for operand in operands], text, constraints, has_side_effects=True)


def with_policy(priority: str, instruction: str) -> str:
    """Adds the last operand of an instruction that takes a hint for L2."""
    return f"{{ .reg .b64 policy; createpolicy.fractional.L2::{priority}.b64 policy; {instruction}, policy; }}"


def _instruction(result_type: Any, text: str, *operands: Any) -> Any:
    return several(result_type, 1, text, *operands)[0]


def multiply(a: Float32, b: Float32 | float) -> Float32:
    """A product that is rounded by itself, never merged into a later addition."""
    return _instruction(Float32, "mul.rn.f32 $0, $1, $2;", a, Float32(b))


def add(a: Float32, b: Float32) -> Float32:
    """A sum that is never merged with an earlier product."""
    return _instruction(Float32, "add.rn.f32 $0, $1, $2;", a, b)


def divide(a: Float32 | float, b: Float32 | float) -> Float32:
    return _instruction(Float32, "div.rn.f32 $0, $1, $2;", Float32(a), Float32(b))


def fma(a: Float32, b: Float32 | float, c: Float32 | float, rounding: str = "rn") -> Float32:
    return _instruction(Float32, f"fma.{rounding}.f32 $0, $1, $2, $3;", a, Float32(b), Float32(c))


def approximate(function: str, x: Float32) -> Float32:
    """One special-function instruction (`rcp`, `ex2`, `sin` or `cos`), which flushes subnormals."""
    return _instruction(Float32, f"{function}.approx.ftz.f32 $0, $1;", x)


def rsqrt(x: Float32) -> Float32:
    return _instruction(Float32, "rsqrt.approx.f32 $0, $1;", x)


def sqrt(x: Float32, *, exact: bool = True) -> Float32:
    return _instruction(Float32, f"sqrt.{'rn' if exact else 'approx'}.f32 $0, $1;", x)


def reciprocal(x: Float32) -> Float32:
    """Within a unit in the last place, subnormals included."""
    return _instruction(Float32, "rcp.approx.f32 $0, $1;", x)


def log2(x: Float32) -> Float32:
    return _instruction(Float32, "lg2.approx.f32 $0, $1;", x)


def larger(a: Float32, b: Float32 | float, *, spread_nan: bool = False) -> Float32:
    return _instruction(Float32, f"max{'.NaN' if spread_nan else ''}.f32 $0, $1, $2;", a, Float32(b))


def smaller(a: Float32, b: Float32 | float) -> Float32:
    return _instruction(Float32, "min.f32 $0, $1, $2;", a, Float32(b))


def limit_magnitude(value: Float32, limit: Float32) -> Float32:
    """Clamp to `[-limit, limit]`, keeping the sign of zero. Needs sm_86."""
    return _instruction(Float32, "min.xorsign.abs.f32 $0, $1, $2;", value, limit)


def limit_bf16_magnitudes(pair: Uint32, limits: Uint32) -> Uint32:
    return _instruction(Uint32, "min.xorsign.abs.bf16x2 $0, $1, $2;", pair, limits)


def blend(a: Uint32, b: Uint32, mask: int) -> Uint32:
    """The bits of `a` where the mask is set, and of `b` elsewhere."""
    return _instruction(Uint32, f"lop3.b32 $0, $1, $2, {mask}, 0xE4;", a, b)


def larger_magnitudes(a: Uint32, b: Uint32, dtype: Any) -> Uint32:
    """For two pairs of 16-bit floats, the larger magnitude in each half, with any sign. NaN spreads. Needs sm_86."""
    return _instruction(Uint32, f"max.NaN.xorsign.abs.{HALVES[dtype]}x2 $0, $1, $2;", a, b)


def larger_pairs(a: Uint32, b: Uint32, dtype: Any) -> Uint32:
    return _instruction(Uint32, f"max.{HALVES[dtype]}x2 $0, $1, $2;", a, b)


def smaller_pairs(a: Uint32, b: Uint32, dtype: Any) -> Uint32:
    return _instruction(Uint32, f"min.{HALVES[dtype]}x2 $0, $1, $2;", a, b)


def multiply_pairs(a: Uint32, b: Uint32, dtype: Any) -> Uint32:
    return fma_pairs(a, b, Uint32(0x80008000), dtype)


def fma_pairs(a: Uint32, b: Uint32, c: Uint32, dtype: Any) -> Uint32:
    return _instruction(Uint32, f"fma.rn.{HALVES[dtype]}x2 $0, $1, $2, $3;", a, b, c)


def larger_halves(a: Uint32, b: Uint32) -> Uint32:
    """Of two pairs of unsigned integers. Needs sm_90."""
    return _instruction(Uint32, "max.u16x2 $0, $1, $2;", a, b)


def dot_bytes(a: Uint32, b: int, c: Int32) -> Int32:
    """`c` plus the products of the unsigned bytes of `a` and `b`."""
    return _instruction(Int32, f"dp4a.u32.u32 $0, $1, {b}, $2;", a, c)


def pack_fp8(name: str, a: Float32, b: Float32, c: Float32, d: Float32) -> Uint32:
    """Round and saturate four values to `e4m3` or `e5m2`, with `a` in the lowest byte. Needs sm_89."""
    convert = f"cvt.rn.satfinite.{name}x2.f32"
    text = f"{{ .reg .b16 lo, hi; {convert} lo, $2, $1; {convert} hi, $4, $3; mov.b32 $0, {{lo, hi}}; }}"
    return _instruction(Uint32, text, a, b, c, d)


def prefetch_to_l2(address: Int64, size: Int32) -> None:
    """Both arguments are multiples of 16 bytes. Needs sm_90."""
    effect("cp.async.bulk.prefetch.L2.global [$0], $1;", address, size)


def prefetch_line_to_l2(address: Int64) -> None:
    effect("prefetch.global.L2 [$0];", address)


def copy_to_shared(target: Int32, source: Int64, size: int = 16) -> None:
    """Start copying 4, 8 or 16 aligned bytes."""
    effect(f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size};", target, source)


def copy_part_to_shared(target: Int32, source: Int64, size: int, present: Int32) -> None:
    """Like `copy_to_shared`, but only the first bytes are read, and the rest are zeros. The whole line goes to L2."""
    effect(f"cp.async.ca.shared.global.L2::128B [$0], [$1], {size}, $2;", target, source, present)


def copy_or_zero_shared(target: Int32, source: Int64, size: Int32) -> None:
    """Start copying 16 aligned bytes. With a `size` of 0 it writes zeros instead. They are the first to leave L2."""
    text = with_policy("evict_first", "cp.async.cg.shared.global.L2::cache_hint [$0], [$1], 16, $2")
    effect(text, target, source, size)


def store_lingering(address: Int64, value: Float32) -> None:
    """For what the next kernel reads: it is the last to leave L2."""
    effect(with_policy("evict_last", "st.global.L2::cache_hint.f32 [$0], $1"), address, value)


def discard_line(address: Int64) -> None:
    """Let L2 drop 128 aligned bytes without writing them back. Their value is then undefined."""
    effect("discard.global.L2 [$0], 128;", address)


def load_fresh(dtype: Any, address: Int64) -> Any:
    """An Int32 or Int64 from L2, which leaves nothing stale in L1."""
    return several(dtype, 1, f"ld.volatile.global.b{dtype.width} $0, [$1];", address, in_order=True)[0]


def load_from_l2(dtype: Any, address: Int64, count: int) -> list:
    return several(
        dtype, count, f"ld.global.cg.v{count}.b32 {registers(0, count)}, [${count}];", address, in_order=True
    )


def store_relaxed(address: Int64, value: Int64) -> None:
    effect("st.relaxed.gpu.global.b64 [$0], $1;", address, value)


def store_release(address: Int64, value: Int64) -> None:
    """A thread that sees the value in `await_value` also sees the stores that were ordered before this one."""
    effect("st.release.gpu.global.b64 [$0], $1;", address, value)


def await_value(address: Int64, value: Int64) -> None:
    attempt = "ld.acquire.gpu.global.b64 seen, [$0]; setp.eq.b64 done, seen, $1;"
    effect(f"{{ .reg .pred done; .reg .b64 seen; AGAIN: {attempt} @!done bra AGAIN; }}", address, value)


def load_shared(address: Int32, size: int) -> list[Uint32]:
    """The words of 1, 2, 4, 8 or 16 aligned bytes."""
    count = max(size // 4, 1)
    shape = f"v{count}.b32 {registers(0, count)}" if count > 1 else f"u{8 * size} $0"
    return several(Uint32, count, f"ld.shared.{shape}, [${count}];", address, in_order=True)


def store_shared_words(address: Int32, words: Sequence[Uint32], *, in_cluster: bool = False) -> None:
    """One, two or four words, aligned to their size."""
    space, vector = "shared::cluster" if in_cluster else "shared", f".v{len(words)}" if len(words) > 1 else ""
    effect(f"st.{space}{vector}.b32 [$0], {registers(1, len(words))};", address, *words)


def store_shared(address: Int32, word: Uint32, size: int = 4) -> None:
    """Store a word's low bytes, or the word over and over."""
    text = f"st.shared.v{size // 4}.b32 [$0], {{{', '.join(['$1'] * (size // 4))}}};"
    effect(text if size > 4 else f"st.shared.b{8 * size} [$0], $1;", address, word)


def count_in_shared(address: Int32) -> Int32:
    """Add one, atomically, and return what was there."""
    return several(Int32, 1, "atom.shared.add.u32 $0, [$1], 1;", address, in_order=True)[0]


def in_block_of_cluster(address: Int32, rank: Int32 | int) -> Int32:
    """The same place in another block's shared memory. Needs sm_90."""
    return _instruction(Int32, "mapa.shared::cluster.u32 $0, $1, $2;", address, Int32(rank))


def barrier_of(threads: int) -> None:
    """Like `cute.arch.barrier`, for the warps of a CTA that have the same role."""
    effect(f"bar.sync 1, {threads};")


def permute_bytes(a: Uint32, b: Uint32, selector: Uint32 | int) -> Uint32:
    """Each nibble of the selector picks a byte, 0 to 3 of `a` or 4 to 7 of `b`. With 8 added, it spreads its sign."""
    return _instruction(Uint32, "prmt.b32 $0, $1, $2, $3;", a, b, Uint32(selector))


def pack_pair(low: Float32, high: Float32, dtype: Any) -> Uint32:
    return _instruction(Uint32, f"cvt.rn.{HALVES[dtype]}x2.f32 $0, $2, $1;", low, high)


def unpack_e4m3(word: Uint32, dtype: Any) -> Uint32:
    """A word's two low bytes as a pair of 16-bit floats. Needs sm_89."""
    pair = _instruction(Uint32, "{ .reg .b16 lo; cvt.u16.u32 lo, $1; cvt.rn.f16x2.e4m3x2 $0, lo; }", word)
    if dtype is cutlass.Float16:
        return pair
    low, high = widen_fp16_pair(pair)
    return pack_pair(low, high, dtype)


def widen_fp16_pair(pair: Uint32) -> list[Float32]:
    text = "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $2; cvt.f32.f16 $0, lo; cvt.f32.f16 $1, hi; }"
    return several(Float32, 2, text, pair)


def scale_pair(pair: Uint32, factors: Uint32, half: int, dtype: Any) -> Uint32:
    """Two 16-bit floats times one half of `factors`. It adds minus zero, since sm_80 cannot just multiply bf16."""
    spread = f".reg .b16 h0, h1; .reg .b32 both; mov.b32 {{h0, h1}}, $2; mov.b32 both, {{h{half}, h{half}}};"
    text = f"{{ {spread} fma.rn.{HALVES[dtype]}x2 $0, $1, both, $3; }}"
    return _instruction(Uint32, text, pair, factors, Uint32(0x80008000))
