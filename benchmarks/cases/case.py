"""An op, its inputs and its peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from benchmarks import checks
from benchmarks.contender import Contender
from benchmarks.results import Setting, label
from benchmarks.timing import Function

Tensors = tuple[Tensor, ...]
PeerChoice = Literal["none", "usual", "all"]


@dataclass(frozen=True)
class Case:
    inputs: Callable[[Any], Tensors]
    """Makes the inputs for a setting."""
    formula: Function
    ours: Sequence[Contender]
    """An op, and its in-place form if it has one. Both meet the same peers."""
    peers: Sequence[Contender]
    variant: str = ""
    only_at: Sequence[Setting] = ()
    """By default, any number of tokens."""
    is_fixed: bool = False
    """Whether it runs at all of `only_at`, whatever numbers of tokens were asked for."""
    check: Callable[[Tensors, Tensors], None] | None = None
    """Takes outputs and inputs, and raises if they are wrong. By default they must be near the formula's."""
    exact: Function | None = None
    """A formula whose bits ours must have. The peers promise none."""
    squared_error: Callable[[Tensors, Tensors], float] | None = None
    """Takes our outputs and the inputs, and returns their squared error as a share of the formula's."""
    memory_bound: bool = True
    """Whether a copy is a fair yardstick."""
    lingering_share: float = 1.0
    """The share of its bytes that L2 keeps in preference to the rest, and which must therefore overflow it alone."""
    group: str = ""

    @property
    def name(self) -> str:
        return label(self.ours[0].name, self.variant)

    def chosen_peers(self, choice: PeerChoice) -> list[Contender]:
        return [peer for peer in self.peers if choice == "all" or (choice == "usual" and not peer.on_request)]

    def settings(self, tokens: Sequence[int]) -> list[Setting]:
        chosen = [setting for setting in self.only_at if self.is_fixed or isinstance(setting, str) or setting in tokens]
        return chosen if self.only_at else list(dict.fromkeys(tokens))

    def verify(self, contender: Contender, outputs: Tensors, inputs: Tensors) -> None:
        if self.exact and contender in self.ours:
            checks.check_bits(outputs[0], self.exact(*inputs))
        elif self.check:
            self.check(outputs, inputs)
        else:
            checks.check_floats(outputs, checks.as_tuple(self.formula(*inputs)))
