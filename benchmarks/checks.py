"""Whether a contender computed the right thing. Rows are judged one by one, so that a single bad row shows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.formats import Format

# Peers round to bf16 at different steps, and some use fast sines. The test suite holds our ops to far less.
_FLOAT_TOLERANCE = 0.02
_QUANTIZATION_SLACK = 1.25


class WrongOutputError(Exception):
    pass


def as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def check_floats(outputs: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = _FLOAT_TOLERANCE) -> None:
    for index, (got, want) in enumerate(zip(outputs, expected, strict=True)):
        if got.dtype != want.dtype:
            raise WrongOutputError(f"output {index} is {got.dtype}, not {want.dtype}")
        error = _row_errors(got, want).max().item()
        if not error <= tolerance:
            raise WrongOutputError(f"a row of output {index} has a relative error of {error:.3g}")


def check_bits(got: Tensor, want: Tensor) -> None:
    if not torch.equal(got.view(torch.uint8), want.view(torch.uint8)):
        raise WrongOutputError("the output does not have the formula's bits")


def check_quantized(form: Format, data: Tensor, scales: Tensor, unquantized: Tensor, *global_scale: Tensor) -> None:
    """Asks for the formula's accuracy and not for its bytes, since libraries choose their scales differently.

    Rows are not compared in pairs: a last bit upstream can decide whether MX clips a row's largest value.
    """
    got = _row_errors(form.decode(data, scales, *global_scale), unquantized)
    want = _row_errors(form.decode(*form.encode(unquantized, *global_scale), *global_scale), unquantized)
    for which, excess in (("worst", got.max() / want.max()), ("average", got.mean() / want.mean())):
        if not excess.item() <= _QUANTIZATION_SLACK:
            raise WrongOutputError(f"the {which} decoded row has {excess.item():.3g} times the formula's error")


def _row_errors(got: Tensor, want: Tensor) -> Tensor:
    rows = want.float().reshape(-1, want.shape[-1] if want.dim() else 1)
    errors: Tensor = (got.reshape(rows.shape) - rows).norm(dim=1) / rows.norm(dim=1)
    return errors
