"""Runs jobs in processes of their own: all prepare at once, and then they measure strictly one at a time."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from benchmarks.contender import describe

_PREPARE_LIMIT_SECONDS = 600
_MEASURE_LIMIT_SECONDS = 120


@dataclass(frozen=True)
class Trying:
    """Says who is about to run, so that a crash can be blamed on it."""

    case: str = ""
    contender: str = ""


# What a job has found, for `keep`. It is neither None nor a string.
Record = Any
Steps = Iterator[Record | Trying]


class Job(ABC):
    name: str

    @abstractmethod
    def prepare(self) -> Steps:
        """Imports and compiles, beside other jobs. Leaves little GPU memory in use."""

    @abstractmethod
    def measure(self) -> Steps:
        """Has the card and the processors to itself."""


@dataclass(frozen=True)
class Crash:
    job: Job
    culprit: Trying
    reason: str


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")
        self.job = job
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, far_end))
        self.process.start()
        far_end.close()
        self.trying = Trying()
        self.crash: Crash | None = None

    def fail(self, reason: str) -> None:
        self.crash = Crash(self.job, self.trying, reason)
        self.stop()
        self.process.join()

    def stop(self) -> None:
        if self.process.pid is not None and self.process.is_alive():
            # Its process group holds the compilers that it started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.kill()


def run(jobs: Sequence[Job], keep: Callable[[Record], None], log: Callable[[str], None]) -> list[Crash]:
    workers: list[_Worker] = []
    try:
        workers.extend(_Worker(job) for job in jobs)
        _finish_phase(workers, "prepared", _PREPARE_LIMIT_SECONDS, keep, log)
        for worker in workers:
            if worker.crash is None:
                with contextlib.suppress(OSError):  # A dead worker is noticed when its pipe is read.
                    worker.pipe.send(None)
                _finish_phase([worker], "measured", _MEASURE_LIMIT_SECONDS, keep, log)
    finally:
        # Only now, because tearing down a CUDA context would disturb the next job's timing.
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.process.join()
    return [worker.crash for worker in workers if worker.crash]


def _finish_phase(
    workers: Sequence[_Worker], phase: str, limit: float, keep: Callable[[Record], None], log: Callable[[str], None]
) -> None:
    deadline = time.monotonic() + limit
    busy = list(workers)
    while busy:
        readable = wait([worker.pipe for worker in busy], max(deadline - time.monotonic(), 0))
        for worker in [worker for worker in busy if worker.pipe in readable or not readable]:
            message = _receive(worker) if readable else f"not {phase} after {limit} s"
            if isinstance(message, Trying):
                worker.trying = message
            elif isinstance(message, str):
                worker.fail(message)
                busy.remove(worker)
                log(f"lost {worker.job.name}: {message}")
            elif message is None:
                busy.remove(worker)
                log(f"{phase} {worker.job.name}")
            else:
                keep(message)


def _receive(worker: _Worker) -> Record | Trying | str | None:
    """A step, or why the worker failed, or None at the end of a phase."""
    try:
        message: Record | Trying | str | None = worker.pipe.recv()
    except (EOFError, OSError):
        worker.process.join(5)
        return f"the process ended with code {worker.process.exitcode}"
    return message


def _serve(job: Job, pipe: Connection) -> None:
    os.setpgid(0, 0)
    try:
        for phase in (job.prepare, job.measure):
            for step in phase():
                pipe.send(step)
            pipe.send(Trying())
            pipe.send(None)
            pipe.recv()
    except (EOFError, BrokenPipeError):  # The run was stopped.
        return
    except Exception as error:
        traceback.print_exc()
        pipe.send(describe(error))
