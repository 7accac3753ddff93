"""Runs a model one block at a time, through its own `forward`, so that it makes its own masks and positions."""

from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_blockops import _compat
from torch_blockops.calibration.batches import Batch

# Brings a block's weights into memory, for as long as it is entered.
Holding = Callable[[Module], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Progress:
    """What a batch has become after some blocks."""

    output: Any = None
    # The dicts that the last block was given, through which blocks may share keys and values.
    shared: dict[str, dict[Any, Any]] | None = None


class _Reached(BaseException):
    """Ends a run. A model's own handlers do not catch it."""


def find_blocks(model: Module, layers: Collection[Module]) -> list[Module]:
    """The list of modules that holds the most of `layers`."""
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    counts = {each: len(set(each.modules()).intersection(layers)) for each in lists}
    return list(max(lists, key=counts.__getitem__)) if any(counts.values()) else []


@contextmanager
def forward_replaced(module: Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextmanager
def parameters_replaced(replacements: Iterable[tuple[Module, str, Tensor]]) -> Iterator[None]:
    """Another module that shares such a parameter keeps it."""
    with ExitStack() as stack:
        for module, name, value in replacements:
            table = _compat.members(module)[0]
            stack.callback(table.__setitem__, name, table[name])
            table[name] = value
        yield


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(iter((*args, *kwargs.values())), None)


def progress_after(output: Any, kwargs: dict[str, Any]) -> Progress:
    return Progress(output, {name: dict(each) for name, each in kwargs.items() if isinstance(each, MutableMapping)})


def copied(value: Any) -> Any:
    return _compat.tree_map_only(Tensor, torch.clone, value)


@dataclass(frozen=True)
class Stage:
    """The part of a model from the end of the blocks that are `done` to the end of `block`, or else of the model."""

    model: Module
    device: torch.device
    done: list[Module]
    block: Module | None

    def advance(self, batch: Batch, progress: Progress) -> Progress:
        results = []

        def stop(_: Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            results.append(progress_after(output, kwargs))
            raise _Reached

        assert self.block is not None
        with self.block.register_forward_hook(stop, with_kwargs=True):
            self._run(batch, progress)
        return results[0]

    def arguments(self, batch: Batch, progress: Progress, modules: list[Module]) -> list[tuple[Any, ...]] | None:
        """Run until all of `modules` have been called, and return the arguments of each, or None if that never is."""
        seen: dict[Module, tuple[Any, ...]] = {}

        def note(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen[module] = (*args, *kwargs.values())
            if len(seen) == len(modules):
                raise _Reached
            # The rest of the run may write to it.
            seen[module] = (copied(seen[module][0]),)

        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            if self.block is not None:
                stack.enter_context(self.block.register_forward_hook(_stop))
            self._run(batch, progress)
        return [seen[module] for module in modules] if len(seen) == len(modules) else None

    def _run(self, batch: Batch, progress: Progress) -> None:
        def replay(output: Any, *_: Any, **kwargs: Any) -> Any:
            for name, content in (progress.shared or {}).items():
                kwargs[name].update(content)
            return output

        with ExitStack() as stack, suppress(_Reached):
            # Only what the last of them returns is used. Copies keep it safe from code that writes in place.
            for blocks in filter(None, (self.done[:-1], self.done[-1:])):
                forward = partial(replay, copied(progress.output))
                for block in blocks:
                    stack.enter_context(forward_replaced(block, forward))
            batch.run(self.model, self.device)


def _stop(*_: Any) -> None:
    raise _Reached
