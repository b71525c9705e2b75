"""Runs the contenders of each case in alternating rounds."""

import dataclasses
import importlib.util
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilefuse.bench.machine import describe_machine
from tilefuse.bench.train.cases import Case
from tilefuse.bench.train.largest_batch import MULTIPLE, largest_batch, why_not_searchable
from tilefuse.bench.train.loops import fill_cache
from tilefuse.bench.train.photos import HEIGHT, WIDTH, find_photos, link_photos, write_photos
from tilefuse.bench.train.speed import measure_speed
from tilefuse.bench.train.trial import Trial, TrialError, run_in_process

OURS, CACHED, LIGHTLY, COMPILED = "tilefuse", "tilefuse, cached", "lightly", "lightly, compiled"
_IMAGES = {"cpu": 1024, "cuda": 4096}
_MAX_WORKERS = 16  # the Trainer's own limit


@dataclass(frozen=True, kw_only=True)
class Options:
    device: torch.device
    precision: str
    seconds: float  # for which a contender is timed in a round
    rounds: int
    compile: bool  # on a GPU
    quick: bool
    data: Path | None = None


def run_cases(
    cases: Sequence[Case], options: Options, say: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """Yields the report so far after each case, as a dict that JSON can hold."""
    device, count = options.device, _IMAGES[options.device.type]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    report = {
        "machine": describe_machine(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "cores": cores,
        "lightly": importlib.util.find_spec("lightly") is not None,
        **{name: getattr(options, name) for name in ("precision", "seconds", "rounds", "compile", "quick")},
    }
    results: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory(prefix="tilefuse-bench-") as folder:
        scratch = Path(folder)
        files = find_photos(options.data, count) if options.data else write_photos(scratch / "generated")
        link_photos(files, scratch / "photos", count)
        report["data"] = {
            "source": options.data.resolve().name if options.data else f"generated at {WIDTH}×{HEIGHT}",
            "files": len(files),
            "mean_bytes": round(statistics.mean(path.stat().st_size for path in files)),
        }
        for case in cases:
            ours = Trial(
                case=case,
                photos=scratch / "photos",
                device=device,
                precision=options.precision,
                threads=min(torch.get_num_threads(), cores),
            )
            results.append(_run_case(ours, options, cores, bool(report["lightly"]), say))
            yield report | {"cases": results}


def _run_case(
    ours: Trial, options: Options, cores: int, with_lightly: bool, say: Callable[[str], None]
) -> dict[str, Any]:
    case, settings = ours.case, ours.case.settings
    trials = {OURS: dataclasses.replace(ours, compile=options.compile)}
    trials[CACHED] = dataclasses.replace(trials[OURS], cache=ours.photos.with_name("cache"))
    if with_lightly:
        trials[LIGHTLY] = _fastest_lightly(ours, options, cores, say)
        if options.compile:
            trials[COMPILED] = dataclasses.replace(trials[LIGHTLY], compile=True)
    result = {
        "name": case.name,
        "method": case.method,
        "settings": dataclasses.asdict(settings),
        "target": case.target,
        "contenders": _alternate(trials, options, say),
    }
    if case.memory:
        sides = {OURS: ours} | ({LIGHTLY: dataclasses.replace(ours, lightly=True)} if with_lightly else {})
        result["memory"] = _largest_batches(sides, case.memory, options, say)
    return result


def _fastest_lightly(ours: Trial, options: Options, cores: int, say: Callable[[str], None]) -> Trial:
    """On a CPU, the workers and the step compete for the cores, so a few ways to share them are tried."""
    workers, threads = min(cores, _MAX_WORKERS), ours.threads
    if options.quick or ours.device.type == "cuda":
        return dataclasses.replace(ours, lightly=True, workers=workers)
    shares = sorted({(0, threads), (max(workers // 2, 1), max(threads // 2, 1)), (workers, threads)})

    def speed(trial: Trial) -> float:
        try:
            rate = run_in_process(measure_speed, trial, options.seconds / 2, False, False).images_per_second
        except TrialError:
            return 0.0  # if all fail, the rounds report why
        say(f"{ours.case.name}: lightly with {trial.workers} workers: {rate:.0f} images/s")
        return rate

    return max((dataclasses.replace(ours, lightly=True, workers=w, threads=t) for w, t in shares), key=speed)


def _alternate(trials: dict[str, Trial], options: Options, say: Callable[[str], None]) -> dict[str, Any]:
    """Every other round is in reverse order, which cancels a drift in the machine's speed."""
    records: dict[str, dict[str, Any]] = {
        name: {"workers": trial.workers, "threads": trial.threads, "rounds": []}
        for name, trial in trials.items()
    }
    for index in range(options.rounds):
        for name in list(trials)[:: -1 if index % 2 else 1]:
            trial, record = trials[name], records[name]
            if "error" in record:
                continue
            try:
                if trial.cache and index == 0:
                    run_in_process(fill_cache, trial)
                speed = run_in_process(measure_speed, trial, options.seconds, index == 0, options.quick)
            except TrialError as error:
                record["error"] = str(error)
                continue
            say(f"{trial.case.name}: round {index + 1}, {name}: {speed.images_per_second:.0f} images/s")
            record["rounds"].append(speed.images_per_second)
            record["images_per_second"] = statistics.median(record["rounds"])
            if index == 0:
                record |= {"gpu_busy": speed.gpu_busy, "splits": speed.splits}
    return records


def _largest_batches(
    sides: dict[str, Trial], budget: int, options: Options, say: Callable[[str], None]
) -> dict[str, Any]:
    if reason := why_not_searchable(options.device, budget):
        return {"budget_bytes": budget, "skipped": reason, "contenders": {}}
    records = {}
    for name, trial in sides.items():
        say(f"{trial.case.name}: the largest batch of {name}")
        try:
            records[name] = largest_batch(
                trial, budget, MULTIPLE if options.quick else _IMAGES[options.device.type]
            )
        except TrialError as error:
            records[name] = {"error": str(error)}
    return {"budget_bytes": budget, "contenders": records}
