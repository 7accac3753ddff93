"""Whether a contender computed the right thing. Rows are judged one by one, so that a single bad row shows."""

from collections.abc import Sequence

from torch import Tensor

from benchmarks import formulas

# Peers round to bf16 at different steps, and some use fast sines. The test suite holds our ops to far less.
_FLOAT_TOLERANCE = 0.02
_QUANTIZATION_SLACK = 1.25


class WrongOutputError(Exception):
    pass


def as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def check_floats(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for index, (got, want) in enumerate(zip(outputs, expected, strict=True)):
        if got.dtype != want.dtype:
            raise WrongOutputError(f"output {index} is {got.dtype}, not {want.dtype}")
        error = _row_errors(got, want).max().item()
        if not error <= _FLOAT_TOLERANCE:
            raise WrongOutputError(f"a row of output {index} has a relative error of {error:.3g}")


def check_nvfp4(data: Tensor, scales: Tensor, unquantized: Tensor, global_scale: Tensor, swizzled: bool) -> None:
    """A last bit upstream can flip a code, so this asks for the formula's accuracy and not for its bytes."""
    got = formulas.dequantize_nvfp4(data, scales, global_scale, swizzled)
    want = formulas.dequantize_nvfp4(*formulas.quantize_nvfp4(unquantized, global_scale, False), global_scale, False)
    excess = (_row_errors(got, unquantized) / _row_errors(want, unquantized)).max().item()
    if not excess <= _QUANTIZATION_SLACK:
        raise WrongOutputError(f"a decoded row has {excess:.3g} times the formula's error")


def _row_errors(got: Tensor, want: Tensor) -> Tensor:
    rows = want.float().reshape(-1, want.shape[-1] if want.dim() else 1)
    errors: Tensor = (got.reshape(rows.shape) - rows).norm(dim=1) / rows.norm(dim=1)
    return errors
