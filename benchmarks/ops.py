"""Checks and times the cases on the GPU."""

import contextlib
import gc
import pkgutil
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from benchmarks import timing
from benchmarks.cases import CASES
from benchmarks.cases.case import Case, PeerChoice, Tensors
from benchmarks.checks import as_tuple
from benchmarks.contender import Contender, describe
from benchmarks.results import OURS, OpTiming, Setting
from benchmarks.timing import Function
from benchmarks.workers import Job, Steps, Trying

_COPIES: dict[str, Function] = {"clone": torch.clone, "elementwise copy": torch.neg}


@dataclass
class OpsJob(Job):
    settings: dict[str, list[Setting]]
    """By case."""
    peers: PeerChoice
    banned: dict[Trying, str] = field(default_factory=dict)
    """Contenders that took an earlier worker down, and how."""

    def __post_init__(self) -> None:
        self.name = ", ".join(self.settings)
        self._functions: dict[Trying, Function] = {}
        self._failures: dict[tuple[Trying, Setting], str] = {}

    def prepare(self) -> Steps:
        entries = [(CASES[name], contender) for name in self.settings for contender in self._contenders(CASES[name])]
        # Ours compile before quack patches the DSL. FlashInfer is last, since it waits for its C++ builds.
        entries.sort(key=lambda entry: (entry[1] not in entry[0].ours, entry[1].name.startswith("FlashInfer")))
        for case, contender in entries:
            who = Trying(case.name, contender.name)
            yield who
            for setting in self.settings[case.name]:
                if who in self.banned:
                    self._failures[who, setting] = self.banned[who]
                    continue
                with self._noting_failure(case, contender, setting):
                    if who not in self._functions:
                        self._functions[who] = contender.load()
                    if contender.name != "eager":  # It compiles nothing, and takes the most memory.
                        arguments = contender.arguments(case.inputs(setting))
                        torch.cuda.empty_cache()
                        self._functions[who](*arguments)
                        del arguments
                torch.cuda.empty_cache()
        # A full collection of the compilers' objects would otherwise land in the middle of a capture.
        gc.collect()
        gc.freeze()
        torch.cuda.empty_cache()

    def measure(self) -> Steps:
        for name, settings in self.settings.items():
            for setting in settings:
                yield from self._measure(CASES[name], setting)
                torch.cuda.empty_cache()

    def _contenders(self, case: Case) -> list[Contender]:
        return [*case.ours, *case.chosen_peers(self.peers)]

    def _measure(self, case: Case, setting: Setting) -> Steps:
        yield Trying()
        torch.manual_seed(0)
        inputs = case.inputs(setting)
        bytes_moved = sum(tensor.nbytes for tensor in (*inputs, *as_tuple(case.formula(*inputs))))
        sets = [_cloned(inputs) for _ in range(timing.set_count(int(bytes_moved * case.lingering_share)))]

        sources = torch.randn(bytes_moved // 4, dtype=torch.bfloat16, device=inputs[0].device)
        copy_sets = [(sources.clone(),) for _ in sets]
        copies = _COPIES if case.memory_bound else {}
        turns = {name: _by_turn(copy, copy_sets) for name, copy in copies.items()}
        scratch, squared_errors, failures = {}, {}, {}
        for contender in self._contenders(case):
            who = Trying(case.name, contender.name)
            if (who, setting) not in self._failures:
                yield who
                with self._noting_failure(case, contender, setting):
                    function, arguments = self._functions[who], contender.arguments(inputs)
                    case.verify(contender, _outputs_of_a_replay(function, arguments), inputs)
                    if contender in case.ours:
                        scratch[contender.name] = _scratch_bytes(function, _cloned(arguments))
                        if case.squared_error:
                            squared_errors[contender.name] = case.squared_error(function(*arguments), inputs)
                    turns[contender.name] = _by_turn(function, [contender.arguments(tensors) for tensors in sets])
            if (who, setting) in self._failures:
                failures[contender.name] = self._failures[who, setting]

        yield Trying()
        times = timing.gpu_microseconds(turns, [(turn,) for turn in range(len(sets))]) if turns else {}
        peer_failures = {peer.name: failures[peer.name] for peer in case.peers if peer.name in failures}
        for form in case.ours:
            yield OpTiming(
                case.group,
                form.name,
                case.variant,
                setting,
                ours=times.get(form.name),
                copies={name: times[name] for name in copies},
                peers={peer.name: times[peer.name] for peer in case.peers if peer.name in times},
                in_place_peers=[peer.name for peer in case.peers if peer.in_place and peer.name in times],
                failures=peer_failures | ({OURS: failures[form.name]} if form.name in failures else {}),
                bytes_moved=bytes_moved,
                input_sets=len(sets),
                scratch_bytes=scratch.get(form.name),
                squared_error=squared_errors.get(form.name),
            )

    @contextlib.contextmanager
    def _noting_failure(self, case: Case, contender: Contender, setting: Setting) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if contender in case.ours:
                traceback.print_exc()
            self._failures[Trying(case.name, contender.name), setting] = describe(error)
        # After a fault on the GPU, or a broken capture, this raises: nothing in this process can be trusted.
        torch.randn(1, device="cuda").item()


@dataclass
class BuildJob(Job):
    """Starts a peer's C++ build at once, so that it is over by the time a case asks for it."""

    builder: str
    arguments: Sequence[str]

    def __post_init__(self) -> None:
        self.name = self.builder

    def prepare(self) -> Steps:
        with contextlib.suppress(Exception):  # The case that needs it will fail too, and report why.
            pkgutil.resolve_name(self.builder)(*self.arguments)
        return iter(())

    def measure(self) -> Steps:
        return iter(())


def _cloned(tensors: Tensors) -> Tensors:
    return tuple(tensor.clone() for tensor in tensors)


def _by_turn(function: Function, sets: Sequence[Tensors]) -> Function:
    return lambda turn: function(*sets[turn])


def _outputs_of_a_replay(function: Function, arguments: Tensors) -> Tensors:
    """What a captured call computes. A kernel that escaped the capture would otherwise pass, and time as free."""
    working = _cloned(arguments)
    function(*working)
    # A synchronization would break the capture, and with it the process.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        function(*working)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with timing.capture() as graph:
        outputs = as_tuple(function(*working))
    for output in outputs:
        (output.view(torch.uint8) if output.itemsize == 1 else output).zero_()  # E8M0 has no zero.
    for tensor, original in zip(working, arguments, strict=True):
        tensor.copy_(original)
    graph.replay()
    copies = _cloned(outputs)
    torch.cuda.synchronize()
    return copies


def _scratch_bytes(function: Function, arguments: Tensors) -> int:
    torch.cuda.reset_peak_memory_stats()
    before: int = torch.cuda.memory_stats()["requested_bytes.all.current"]
    outputs = as_tuple(function(*arguments))
    peak: int = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return peak - before - sum(output.nbytes for output in outputs if all(output is not x for x in arguments))
