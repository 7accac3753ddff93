"""Single instructions that the DSL lacks, or whose exact form matters."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Float32: "f", Uint32: "r", Int32: "r", Int64: "l"}


def _instruction(result_type: Any, text: str, *operands: Any) -> Any:
    constraints = ["=" + _CONSTRAINTS[result_type], *(_CONSTRAINTS[type(operand)] for operand in operands)]
    values = [operand.ir_value() for operand in operands]
    return result_type(llvm.inline_asm(result_type.mlir_type, values, text, ",".join(constraints)))


def multiply(a: Float32, b: Float32 | float) -> Float32:
    """A product that is rounded by itself, never merged into a later addition."""
    return _instruction(Float32, "mul.rn.f32 $0, $1, $2;", a, Float32(b))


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
    pair = "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"
    return _instruction(Uint32, f"max.NaN.xorsign.abs.{pair} $0, $1, $2;", a, b)


def pack_fp8(name: str, a: Float32, b: Float32, c: Float32, d: Float32) -> Uint32:
    """Round and saturate four values to `e4m3` or `e5m2`, with `a` in the lowest byte. Needs sm_89."""
    convert = f"cvt.rn.satfinite.{name}x2.f32"
    text = f"{{ .reg .b16 lo, hi; {convert} lo, $2, $1; {convert} hi, $4, $3; mov.b32 $0, {{lo, hi}}; }}"
    return _instruction(Uint32, text, a, b, c, d)


def prefetch_to_l2(address: Int64, size: Int32) -> None:
    """Both arguments are multiples of 16 bytes. Needs sm_90."""
    operands = [address.ir_value(), size.ir_value()]
    llvm.inline_asm(None, operands, "cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r", has_side_effects=True)


def prefetch_line_to_l2(address: Int64) -> None:
    llvm.inline_asm(None, [address.ir_value()], "prefetch.global.L2 [$0];", "l", has_side_effects=True)


def copy_to_shared(target: Int32, source: Int64) -> None:
    """Start copying an aligned vector of 16 bytes."""
    operands = [target.ir_value(), source.ir_value()]
    llvm.inline_asm(None, operands, "cp.async.cg.shared.global [$0], [$1], 16;", "r,l", has_side_effects=True)
