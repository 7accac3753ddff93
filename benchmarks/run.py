"""Turns a selection into jobs, runs them, and saves each result as it comes."""

import os
import tempfile
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

import torch

from benchmarks import workers
from benchmarks.block import BlockJob
from benchmarks.cases import CASES
from benchmarks.cases.case import Case, PeerChoice
from benchmarks.host import FirstCallJob, HostJob
from benchmarks.models.compile_time import CompileTimeJob
from benchmarks.models.fine_tuning import Fp8LayerJob, FusedLossJob, LoraJob, LoraMemoryJob
from benchmarks.models.loading import LoadJob
from benchmarks.models.steps import DecodeJob, GraphedDecodeJob, PrefillJob, TrainingJob
from benchmarks.models.whole_decode import WholeDecodeJob
from benchmarks.ops import BuildJob, OpsJob
from benchmarks.peers import SLOW_BUILDS
from benchmarks.results import OURS, OpTiming, Record, Results, Setting, label, versions
from benchmarks.train_step import TrainStepJob
from benchmarks.workers import Crash, Job

_MOST_OP_WORKERS = 14
_COMPILES_PER_TUNING = 8
_MODEL_JOBS = (
    *(PrefillJob, DecodeJob, GraphedDecodeJob, TrainingJob, WholeDecodeJob),
    *(FusedLossJob, LoraJob, LoraMemoryJob, Fp8LayerJob, LoadJob),
)
_OTHER_JOBS = [job.name for job in (HostJob, BlockJob, TrainStepJob, FirstCallJob, *_MODEL_JOBS, CompileTimeJob)]
_WHOLE_MODELS = ("bf16 Inductor", "inductor"), ("bf16 our backend", "blockops"), ("ours NVFP4", "blockops")
_PACKAGES = (
    *("torch-blockops", "torch", "triton", "nvidia-cutlass-dsl", "apache-tvm-ffi"),
    *("flashinfer-python", "quack-kernels", "liger-kernel", "torchao", "transformers"),
)


def run(path: Path, only: Sequence[str], skip: Sequence[str], tokens: Sequence[int], peers: PeerChoice) -> Results:
    start = time.monotonic()
    settings = _select(only, skip, tokens)
    if not torch.cuda.is_available():
        raise SystemExit("The benchmark needs a CUDA GPU. Without one, --report redraws saved results.")
    results = Results(torch.cuda.get_device_name(), versions(_PACKAGES))
    labels = [label(form.name, case.variant) for case in CASES.values() for form in case.ours]

    def keep(record: Record) -> None:
        results.add(record)
        results.ops.sort(key=lambda timing: (labels.index(timing.label), timing.setting))
        results.seconds = time.monotonic() - start
        results.save(path)

    def log(message: str) -> None:
        print(f"{time.monotonic() - start:4.0f} s  {message}", flush=True)

    def asked_for(jobs: Sequence[Job]) -> list[Job]:
        return [job for job in jobs if _matches(only, job.name) and not _matches(skip, job.name)]

    # The workers already fill the cores, and a pool of compilers would stay busy into the timings.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as empty_cache, tempfile.TemporaryDirectory() as empty_caches:
        ours_only = peers == "none"
        others = [HostJob(ours_only), BlockJob(), TrainStepJob(ours_only), FirstCallJob(Path(empty_cache))]
        compiles = [CompileTimeJob(*who, Path(empty_caches)) for who in (("Inductor", "inductor"), (OURS, "blockops"))]
        # Every model job holds a model of its own, and an 80 GB card holds one of these waves.
        waves = [
            [*_builds(settings, peers), *_share_out(settings, peers), *asked_for(others)],
            asked_for([PrefillJob(ours_only), DecodeJob(ours_only), GraphedDecodeJob(ours_only)]),
            asked_for([TrainingJob(ours_only), *compiles]),
            asked_for([WholeDecodeJob(*form) for form in _WHOLE_MODELS]),
            asked_for([FusedLossJob(ours_only)]),
            asked_for([LoraJob(ours_only)]),
            asked_for([LoraMemoryJob(), Fp8LayerJob(ours_only)]),
            asked_for([LoadJob(Path(empty_caches))]),
        ]
        crashes = [crash for wave in waves for crash in workers.run(wave, keep, log)]

    retries = [_without_culprit(crash, results) for crash in crashes]
    final = [crash for crash, retry in zip(crashes, retries, strict=True) if retry is None]
    for crash in final + workers.run([retry for retry in retries if retry], keep, log):
        if isinstance(crash.job, OpsJob):
            for name, missing in _unmeasured(crash.job, results).items():
                case, failures = CASES[name], {OURS: "its worker was lost"}
                for form, setting in product(case.ours, missing):
                    keep(OpTiming(case.group, form.name, case.variant, setting, failures=failures))
        if not isinstance(crash.job, BuildJob):
            results.lost[crash.job.name] = crash.reason
    results.seconds = time.monotonic() - start
    results.save(path)
    return results


def _matches(patterns: Sequence[str], *names: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _names(case: Case) -> list[str]:
    return [case.group, *(name for form in case.ours for name in (form.name, label(form.name, case.variant)))]


def _select(only: Sequence[str], skip: Sequence[str], tokens: Sequence[int]) -> dict[str, list[Setting]]:
    known = [*(name for case in CASES.values() for name in _names(case)), *_OTHER_JOBS]
    for pattern in (*only, *skip):
        if not _matches([pattern], *known):
            raise SystemExit(f"{pattern} matches none of: {', '.join(dict.fromkeys(known))}")
    chosen = [case for case in CASES.values() if _matches(only, *_names(case)) and not _matches(skip, *_names(case))]
    return {case.name: settings for case in chosen if (settings := case.settings(tokens))}


def _share_out(settings: dict[str, list[Setting]], peers: PeerChoice) -> list[OpsJob]:
    def compiles(name: str) -> int:
        chosen = CASES[name].chosen_peers(peers)
        tuning = _COMPILES_PER_TUNING * sum(peer.tuned_kernels for peer in chosen)
        return len(settings[name]) * (1 + sum(peer.compiled for peer in chosen)) + tuning

    count = min(len(settings), len(os.sched_getaffinity(0)), _MOST_OP_WORKERS)
    shares: list[list[str]] = [[] for _ in range(count)]
    for name in sorted(settings, key=compiles, reverse=True):
        min(shares, key=lambda share: sum(map(compiles, share))).append(name)
    return [OpsJob({name: settings[name] for name in share}, peers) for share in shares]


def _builds(settings: dict[str, list[Setting]], peers: PeerChoice) -> list[BuildJob]:
    sources = [peer.source or "" for name in settings for peer in CASES[name].chosen_peers(peers)]
    needed = [build for prefix, build in SLOW_BUILDS.items() if any(source.startswith(prefix) for source in sources)]
    return [BuildJob(builder, arguments) for builder, *arguments in needed]


def _unmeasured(job: OpsJob, results: Results) -> dict[str, list[Setting]]:
    done = {(timing.label, timing.setting) for timing in results.ops}
    left = {name: [each for each in settings if (name, each) not in done] for name, settings in job.settings.items()}
    return {name: settings for name, settings in left.items() if settings}


def _without_culprit(crash: Crash, results: Results) -> OpsJob | None:
    if not isinstance(crash.job, OpsJob) or not crash.culprit.contender:
        return None
    return OpsJob(_unmeasured(crash.job, results), crash.job.peers, {crash.culprit: f"crashed: {crash.reason}"})
