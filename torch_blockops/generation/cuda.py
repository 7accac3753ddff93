"""The parts of the loop that only a GPU runs: capture, replay, and reading tokens without draining the stream."""

import contextlib
import gc
import threading
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from torch_blockops.checkpoints.files import first_line
from torch_blockops.generation import refusal

# Held for a capture, of which PyTorch allows one at a time, and for any use of the random generator.
EXCLUSIVE = threading.RLock()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collecting some other graph in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _spare_random_state(device: torch.device) -> Iterator[None]:
    """A capture claims the generator's state: other threads cannot draw from it, nor anyone after a failed capture."""
    generator = torch.cuda.default_generators[device.index]
    state = generator.graphsafe_get_state()
    try:
        generator.graphsafe_set_state(generator.clone_state())
        yield
    finally:
        generator.graphsafe_set_state(state)


class StepGraph:
    """Runs a step, from a CUDA graph as soon as it can. Steps with equal keys must launch the same work."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._key: Hashable = None
        self._is_warm = self._is_captured = self._has_failed = False

    def select(self, key: Hashable) -> None:
        if key != self._key:
            self._key = key
            self._is_warm = self._is_captured = self._has_failed = False

    def run(self, step: Callable[[], None]) -> None:
        """The first step runs eagerly and so loads the kernels. It is a real one, so there is nothing to undo."""
        if self._is_warm and not self._is_captured and not self._has_failed:
            try:
                self._capture(step)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                # A capture runs nothing, so the step can still be taken.
                self._graph, self._has_failed = None, True
                refusal.report(f"capture failed: {first_line(error)}", "runs without a CUDA graph")
        if self._graph is not None and self._is_captured:
            self._graph.replay()
        else:
            step()
            self._is_warm = True

    def _capture(self, step: Callable[[], None]) -> None:
        """`torch.cuda.graph` would first wait for the prefill, and empty the allocator's cache."""
        # Each graph takes over the memory of the one before, which would otherwise stay reserved.
        graph, pool = torch.cuda.CUDAGraph(), None if self._graph is None else self._graph.pool()
        with EXCLUSIVE, _without_garbage_collection(), torch.cuda.stream(self._stream):
            try:
                with _spare_random_state(self._device):
                    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                step()
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        self._graph, self._is_captured = graph, True


def start_reading(tokens: Tensor) -> Callable[[], Tensor]:
    """Queue a copy to the host. The result waits for that copy alone, and not for the steps queued after it."""
    host = torch.empty(tokens.shape, dtype=tokens.dtype, device="cpu", pin_memory=True)
    host.copy_(tokens, non_blocking=True)
    copied = torch.cuda.current_stream(tokens.device).record_event()

    def finish() -> Tensor:
        copied.synchronize()
        # A streamer may keep what it is given, and pinned memory is scarce.
        return torch.empty(host.shape, dtype=host.dtype, device="cpu").copy_(host)

    return finish
