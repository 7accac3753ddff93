"""The contents of results.json. All times are in microseconds unless their name says otherwise."""

import json
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

SMALL, MEDIUM, LARGE = 16, 2048, 16384
CONTIGUOUS, CHANNELS_LAST = "contiguous", "channels-last"
OURS, CUBLAS = "ours", "cuBLAS bf16"
LAYER_WEIGHTS = "qkv", "out", "gate-up", "down"

Setting = int | str
"""What varies within a case: the number of tokens, or the memory format of a fixed shape."""


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Those of Python and CUDA, and of the packages that are installed."""
    import torch

    found = {"Python": platform.python_version(), "CUDA": str(torch.version.cuda)}
    for package in packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def label(op: str, variant: str) -> str:
    return f"{op}:{variant}" if variant else op


def title(setting: Setting) -> str:
    return setting if isinstance(setting, str) else "1 token" if setting == 1 else f"{setting} tokens"


@dataclass
class OpTiming:
    """One of our ops at one setting, with everything that was timed in the same rounds."""

    group: str
    op: str
    variant: str
    setting: Setting
    ours: float | None = None
    copies: dict[str, float] = field(default_factory=dict)
    peers: dict[str, float] = field(default_factory=dict)
    in_place_peers: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """Why a contender has no time, by its name or `OURS`."""
    bytes_moved: int = 0
    input_sets: int = 0
    scratch_bytes: int | None = None
    """Peak memory beyond the outputs."""
    squared_error: float | None = None
    """Of a searched scale, as a share of the plain rule's."""

    @property
    def label(self) -> str:
        return label(self.op, self.variant)

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def of_copy(self) -> float | None:
        return min(self.copies.values()) / self.ours if self.ours and self.copies else None

    @property
    def speedup(self) -> float | None:
        return min(self.peers.values()) / self.ours if self.ours and self.peers else None


def by_group(timings: list[OpTiming]) -> dict[str, list[OpTiming]]:
    return {name: [t for t in timings if t.group == name] for name in dict.fromkeys(t.group for t in timings)}


def settings_of(timings: list[OpTiming]) -> list[Setting]:
    return sorted({timing.setting for timing in timings}, reverse=True)


def layer_times(timings: list[OpTiming], prefix: str) -> dict[Setting, dict[str, float]]:
    """By tokens and contender, the sum over the four cases whose labels begin with `prefix`, if it has all four."""
    layers: dict[Setting, dict[str, float]] = {}
    products = [timing for timing in timings if timing.label.startswith(prefix)]
    for setting in reversed(settings_of(products)):
        each = [
            ({OURS: t.ours} if t.ours else {}) | t.peers | ({"copy": min(t.copies.values())} if t.copies else {})
            for t in products
            if t.setting == setting
        ]
        if len(each) == len(LAYER_WEIGHTS):
            layers[setting] = {who: sum(t[who] for t in each) for who in each[0] if all(who in t for t in each)}
    return layers


@dataclass
class WallTiming:
    """Contenders timed by the host's clock."""

    name: str
    times: dict[str, float]
    failures: dict[str, str] = field(default_factory=dict)
    note: str = ""
    peak_bytes: dict[str, int] = field(default_factory=dict)


@dataclass
class FirstCall:
    seconds: float
    cached_kernels: int
    files_written: list[str]


Record = OpTiming | WallTiming | FirstCall


@dataclass
class Results:
    card: str
    versions: dict[str, str]
    ops: list[OpTiming] = field(default_factory=list)
    wall: dict[str, WallTiming] = field(default_factory=dict)
    first_call: FirstCall | None = None
    lost: dict[str, str] = field(default_factory=dict)
    """Why a worker did not finish, by its job."""
    seconds: float = 0.0

    def add(self, record: Record) -> None:
        if isinstance(record, OpTiming):
            self.ops.append(record)
        elif isinstance(record, WallTiming):
            # Contenders that each need a process of their own come one by one.
            joined = self.wall.setdefault(record.name, record)
            joined.times.update(record.times)
            joined.peak_bytes.update(record.peak_bytes)
        else:
            self.first_call = record

    @property
    def ours_failed(self) -> bool:
        timings: list[OpTiming | WallTiming] = [*self.ops, *self.wall.values()]
        return bool(self.lost) or any(name.startswith(OURS) for timing in timings for name in timing.failures)

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        raw = json.loads(path.read_text())
        raw["ops"] = [OpTiming(**timing) for timing in raw["ops"]]
        raw["wall"] = {name: WallTiming(**timing) for name, timing in raw["wall"].items()}
        raw["first_call"] = raw["first_call"] and FirstCall(**raw["first_call"])
        return cls(**raw)
