"""Compiles kernels without a GPU, and keeps them on disk.

An entry is an object file followed by its SHA-256. It appears by an atomic rename, so processes share the folder
without locks; at worst two of them compile the same kernel.
"""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import cutlass
import tvm_ffi
from cutlass import cute

from cute_kernels.runtime.device import Architecture

_SYMBOL = "launch"
_DIGEST_BYTES = hashlib.sha256().digest_size
# From 4.9 the DSL prints a warning unless told how `%` treats negative numbers, which no kernel gives it.
_REMAINDER_OPTION = "" if cutlass.__version__.startswith("4.8.") else " --divmod-semantics=legacy"
# The DSL's compile options are process-wide.
_LOCK = threading.Lock()


class Program(Protocol):
    """A frozen dataclass whose repr tells it from every other kernel. Its `__call__` is the DSL launcher."""

    @property
    def architecture(self) -> Architecture: ...

    def argument_types(self) -> list[Any]: ...


def folder() -> Path:
    if chosen := os.environ.get("BLOCKOPS_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch-blockops").expanduser()


def toolchain() -> dict[str, str]:
    cuda = cutlass.CUDA_VERSION
    return {"CuTe DSL": f"{cutlass.__version__} (CUDA {cuda.major}.{cuda.minor})", "TVM-FFI": tvm_ffi.__version__}


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()


def entry_path(program: Program) -> Path:
    key = repr((_source_digest(), toolchain(), platform.machine(), program))
    return folder() / f"{program.architecture.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.o"


def _compile(program: Program, target: Path) -> None:
    compiled = cute.compile(
        program,
        cute.runtime.make_fake_stream(),
        tuple(number_type(0) for number_type in program.argument_types()),
        options=f"--enable-tvm-ffi --gpu-arch {program.architecture.name}{_REMAINDER_OPTION}",
    )
    compiled.export_to_c(str(target), _SYMBOL)


def _is_whole(entry: Path) -> bool:
    try:
        content = entry.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def _publish(content: bytes, entry: Path) -> None:
    partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content + hashlib.sha256(content).digest())
        partial.replace(entry)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        warnings.warn(
            f"blockops: cannot write to the kernel cache {entry.parent} ({error.strerror}), so each process will "
            "compile its own kernels; set BLOCKOPS_CACHE_DIR to a writable folder",
            stacklevel=1,
        )


def _open(path: Path) -> Callable[..., None]:
    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


# Never evicted: a captured CUDA graph may still refer to a kernel's code.
_LOADED: dict[Program, Callable[..., None]] = {}


def load(program: Program) -> Callable[..., None]:
    """Return the program's launcher, which takes a stream and a tuple of its arguments."""
    with _LOCK:
        if program not in _LOADED:
            entry = entry_path(program)
            if _is_whole(entry):
                _LOADED[program] = _open(entry)
            else:
                with tempfile.TemporaryDirectory() as scratch:
                    compiled = Path(scratch, "kernel.o")
                    _compile(program, compiled)
                    _LOADED[program] = _open(compiled)
                    _publish(compiled.read_bytes(), entry)
        return _LOADED[program]
