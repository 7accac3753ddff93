"""Run-time control flow as plain functions.

The DSL rewrites `if` and `for` only inside its decorated functions, and treats every object that such a statement
touches as state to carry. With these helpers the rest of the code is ordinary Python that runs once, while tracing.
A condition that is a Python bool is decided then.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
from cutlass import Int32, cute

from cute_kernels.runtime.device import Architecture


@cute.jit
def _when(condition: cutlass.Boolean, body: cutlass.Constexpr) -> None:
    if condition:
        body()


@cute.jit
def _either(condition: cutlass.Boolean, body: cutlass.Constexpr, otherwise: cutlass.Constexpr) -> None:
    if condition:
        body()
    else:
        otherwise()


def when(condition: Any, body: Callable[[], None], otherwise: Callable[[], None] | None = None) -> None:
    """Results leave a branch through memory or a register fragment."""
    if isinstance(condition, bool):
        (body if condition else otherwise or (lambda: None))()
    elif otherwise is None:
        _when(condition, body)
    else:
        _either(condition, body, otherwise)


@cute.jit
def repeat(start: Any, stop: Any, step: Any, body: cutlass.Constexpr) -> None:
    """Call `body(index)` in a loop that is not unrolled. The index has the type of `start`."""
    for turn in cutlass.range(Int32((stop - start + (step - 1)) // step), unroll=1):
        body(start + type(start)(turn) * step)


@cute.jit
def repeat_while(condition: cutlass.Constexpr, body: cutlass.Constexpr) -> None:
    while condition():
        body()


def select(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, bool):
        return a if condition else b
    return type(a)(cutlass.select_(condition, a, type(a)(b)))


def pick(index: Any, values: Sequence[Any]) -> Any:
    """`values[index]` for a run-time index, without leaving registers."""
    chosen = values[0]
    for place, value in enumerate(values[1:], 1):
        chosen = select(index == place, value, chosen)
    return chosen


def keep_loads_together() -> None:
    """Stops the assembler from saving registers by moving the loads above down to their first use."""
    cute.arch.sync_warp()


def await_earlier_kernels(architecture: Architecture) -> None:
    """A kernel may start while the one before it is still running, so this must precede every store, and every load.

    The next kernel starts only after this wait. It may therefore load early what was written before this one began.
    """
    if architecture.overlaps_launches:
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
