"""Recognizes a gated delta net, such as Qwen3.5's linear attention, whose step is then `decode_gated_delta`.

Its parts are guessed by their names. The guess stands only if the module's own code is proved to compute what the op's
reference does with them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.functional.gated_delta import decode_gated_delta
from torch_blockops.generation import recurrent
from torch_blockops.generation.examples import Examples, state_unchanged
from torch_blockops.generation.launches import State
from torch_blockops.reference import gated_delta as reference
from torch_blockops.tracing import identities
from torch_blockops.tracing.graph import Untraceable

# The two large ones are joined, and then the two small ones, which checkpoints often leave unquantized.
PROJECTIONS = "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"
OUTPUT = "out_proj"
weights_of = operator.attrgetter("conv1d.weight", "A_log", "dt_bias", "norm.weight")
eps_of = operator.attrgetter("norm.variance_epsilon")
# The proof's time grows with the batch, and two sequences show whether they mix.
_MOST_SEQUENCES = 2
# By a module's recording and its eps. Each layer is recorded, but those that are alike share a proof.
_VERDICTS: dict[tuple[identities.Recording, float], bool] = {}


def launch(state: State, index: int, products: Sequence[Tensor], weights: Sequence[Tensor], eps: float) -> Tensor:
    return _step(decode_gated_delta, state.recurrent.layers[index], products, weights, eps)


def _step(op: Callable[..., Tensor], layer: Any, products: Sequence[Tensor], weights: Any, eps: float) -> Tensor:
    states = layer.conv_states[0], layer.recurrent_states[0]
    return op(*(each[:, 0] for each in products), *states, weights[0][:, 0], *weights[1:], eps)[:, None]


class _Projection(Module):
    """Stands for any function: it notes what it is given, and returns an unknown."""

    def __init__(self, result: Tensor, seen: list[Tensor]) -> None:
        super().__init__()
        self._result, self._note = result, seen.append

    def forward(self, x: Tensor) -> Tensor:
        self._note(x.clone())
        return self._result.clone()


def is_gated_delta(
    module: Any, run: Callable[[Module, Tensor, Any], Any], x: Tensor, prefilled: Any, examples: Examples
) -> bool:
    """`run(module, x, layer)` calls a copy as the model does, with a layer of the cache like `prefilled`."""

    def shortened(tensor: Tensor) -> Tensor:
        return examples.tensor(
            [min(each, _MOST_SEQUENCES) for each in tensor.shape[:1]] + [*tensor.shape[1:]], tensor.dtype
        )

    try:
        copy, x, layer = examples.module(module), shortened(x), recurrent.copy_of_layer(prefilled, shortened)
        weights, eps, (_, heads, _, value_dim) = weights_of(copy), eps_of(copy), layer.recurrent_states[0].shape
        widths = layer.conv_states[0].shape[1], heads * value_dim, heads, heads, x.shape[-1]
        if widths != tuple(getattr(module, name).out_features for name in (*PROJECTIONS, OUTPUT)):
            return False
    except (AttributeError, KeyError, ValueError):
        return False
    *products, output = unknowns = [examples.tensor((len(x), 1, width), x.dtype) for width in widths]
    seen: list[list[Tensor]] = [[] for _ in unknowns]
    _compat.members(copy)[2].update(zip((*PROJECTIONS, OUTPUT), map(_Projection, unknowns, seen), strict=True))

    def stock() -> list[Tensor]:
        with state_unchanged(copy, layer):
            result = run(copy, x, layer)
        if not isinstance(result, Tensor) or result.dtype is not x.dtype or any(len(each) != 1 for each in seen):
            raise Untraceable("it does not call each projection once")
        return [*(each[0] for each in seen), result]

    def ours() -> list[Tensor]:
        for counter in recurrent.counters(layer):
            counter.add_(1)
        return [*[x] * len(products), _step(reference.step, layer, products, weights, eps), output]

    inputs = [x, *unknowns, *weights, *recurrent.tensors(layer)]
    try:
        theirs = examples.run("a step", identities.recorded, stock, inputs)
        if (theirs, eps) not in _VERDICTS:
            # The op's own checks.
            examples.run("the op", _step, decode_gated_delta, layer, products, weights, eps)
            reference_step = examples.run("a step", identities.recorded, ours, inputs)
            _VERDICTS[theirs, eps] = identities.are_identical(theirs, reference_step)
        return _VERDICTS[theirs, eps]
    except Untraceable:
        return False
