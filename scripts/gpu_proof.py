"""Builds this checkout, then tests, sanitizes and times it on a GPU, and writes one results file.

It needs no network and installs nothing: the package, and a log of each stage, go in build/gpu-proof.
It exits with 0 only if every stage that was asked for passed.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
GRACE_SECONDS = 5  # for an interrupted pytest to write its counts
POLL_SECONDS = 0.1
NOT_ASKED_FOR = "not asked for"
LIBRARIES = ("numpy", "triton")  # besides torch
# The part of the train extra that `tilefuse bench train` imports.
TRAIN_EXTRA = ("PIL", "accelerate", "matplotlib", "rich", "safetensors", "tensorboard", "timm", "typer")
WORKER_BYTES = 6 * 2**30  # of GPU memory: the tests of offsets past 2^31 take 4 GiB


@dataclass(frozen=True)
class Stage:
    """Commands that run in turn until one fails."""

    name: str
    time_weight: float  # its relative part of the time limit. Unused time passes to the next stage.
    commands: Sequence[Sequence[str | Path]]
    packages: Sequence[str] = ()
    programs: Sequence[str] = ()
    variables: dict[str, str] = field(default_factory=dict)
    concurrent: bool = False  # adjacent concurrent stages run together, on the largest of their weights


def plan(work: Path, workers: int) -> list[Stage]:
    python, package = sys.executable, work / "site" / "tilefuse"

    def pytest(
        name: str, weight: float, arguments: list[str], tool: str | None = None, concurrent: bool = True
    ) -> Stage:
        command = [python, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors", *arguments]
        command += [f"--junitxml={work / name}.xml", "-p", "no:cacheprovider"]
        packages = [*LIBRARIES, "pytest", "hypothesis"]
        if tool is None:
            if importlib.util.find_spec("xdist"):
                command += ["-n", str(workers), "--dist", "worksteal"]
            return Stage(name, weight, [command], packages, [], {"OMP_NUM_THREADS": "1"}, concurrent)
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "86"]
        sanitizer += ["--launch-timeout", "120"]  # importing torch can outlast the default
        # Libraries probe the driver with calls that may fail, and Triton's compiler needs no watching.
        sanitizer += ["--report-api-errors", "no", "--target-processes", "application-only"]
        # In the caching allocator's large blocks, an out-of-bounds access would go unseen.
        variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
        return Stage(
            name, weight, [sanitizer + command], packages, ["compute-sanitizer"], variables, concurrent
        )

    configure: list[str | Path] = ["cmake", "-GNinja", "-S", ROOT, "-B", work / "cmake"]
    configure += [f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={package}", f"-DPython_EXECUTABLE={python}"]
    if importlib.util.find_spec("pybind11"):
        configure.append(f"-Dpybind11_DIR={importlib.import_module('pybind11').get_cmake_dir()}")
    load = [python, "-c", "import tilefuse._C, tilefuse._cuda"]
    small_cases = ["tests/gpu/test_kernels_alone.py"]
    ops = ["tests/ops", "tests/nn", "tests/kernels", "tests/views"]
    tune = [python, "-m", "tilefuse", "tune", "clip_loss:B=1024 D=768", "nt_xent:B=8192 D=128 TF32"]
    own_file = {"TILEFUSE_TUNING_FILE": str(work / "tuning.json")}
    # One uncompiled case is all that the time limit allows.
    train: list[str | Path] = [python, "-m", "tilefuse", "bench", "train", "simclr", "--device", "cuda"]
    train += ["--quick", "--json", work / "training.json"]
    tools = ["cmake", "ninja", os.environ.get("CUDACXX", "nvcc")]
    return [
        Stage("build", 6, [configure, ["cmake", "--build", work / "cmake"], load], ["pybind11"], tools),
        # This compiles the small cases on all cores. A sanitizer, in its one process, finds them cached.
        pytest("graphs-and-streams", 7, ["tests/gpu"], concurrent=False),
        pytest("ops", 25, [*ops, "-k", "triton or cuda"]),
        pytest("memcheck", 25, small_cases, tool="memcheck"),
        pytest("racecheck", 25, small_cases, tool="racecheck"),
        Stage("tune", 4, [tune], [*LIBRARIES, "typer", "rich"], [], own_file),
        Stage("training", 10, [train], [*LIBRARIES, *TRAIN_EXTRA]),
        Stage(
            "benchmark", 19, [[python, ROOT / "scripts/gpu_benchmark.py", work / "benchmark.json"]], LIBRARIES
        ),
    ]


def copy_package(work: Path) -> None:
    """Copies only the Python files. The build adds the compiled modules."""
    if work.exists():
        shutil.rmtree(work)
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    # It follows the link to kernels/triton.
    shutil.copytree(ROOT / "python/tilefuse", work / "site/tilefuse", ignore=ignore)


def environment(work: Path) -> dict[str, str]:
    variables = {
        name: x for name, x in os.environ.items() if name not in ("TILEFUSE_BACKEND", "TRITON_INTERPRET")
    }
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    paths = {
        "PATH": [Path(sys.executable).parent, os.environ.get("PATH"), toolkit],
        "PYTHONPATH": [work / "site", os.environ.get("PYTHONPATH")],
    }
    variables |= {name: os.pathsep.join(str(x) for x in entries if x) for name, entries in paths.items()}
    # A tuning file of the user's would send some calls to other designs, or to the plain formula.
    return variables | {"PYTHONUNBUFFERED": "1", "TILEFUSE_TUNING_FILE": str(work / "untuned.json")}


def execute(
    command: Sequence[str | Path],
    variables: dict[str, str],
    log: Path,
    deadline: float,
    stop: threading.Event,
) -> int | None:
    """The exit status, or None at the deadline or `stop`. No process that the command started outlives it."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        while time.monotonic() < deadline and not stop.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(POLL_SECONDS)
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def count_tests(junit: Path) -> dict[str, int]:
    counts = {"passed": 0, "failed": 0, "skipped": 0}
    with contextlib.suppress(ElementTree.ParseError):  # cut short by the deadline
        for case in ElementTree.parse(junit).iterfind(".//testcase[@name]"):
            tags = {child.tag for child in case}
            kind = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
            counts[kind] += 1
    return counts


def run_stage(stage: Stage, work: Path, deadline: float, stop: threading.Event) -> dict[str, Any]:
    variables = environment(work) | stage.variables
    missing = [f"the Python package {x}" for x in stage.packages if not importlib.util.find_spec(x)]
    missing += [f"the program {x}" for x in stage.programs if not shutil.which(x, path=variables["PATH"])]
    if missing:
        return {"status": "skipped", "reason": f"it needs {' and '.join(missing)}"}

    start, log, junit = time.monotonic(), work / f"{stage.name}.log", work / f"{stage.name}.xml"
    outcome: dict[str, Any] = {"status": "passed"}
    for command in stage.commands:
        if (status := execute(command, variables, log, deadline, stop)) != 0:
            reason = "it ran out of time; see --minutes" if status is None else f"exit status {status}"
            outcome = {"status": "failed", "reason": reason}
            break
    outcome["seconds"] = round(time.monotonic() - start, 1)
    if junit.exists():
        outcome["tests"] = count_tests(junit)
        if outcome["status"] == "passed" and not outcome["tests"]["passed"]:
            outcome |= {"status": "failed", "reason": "no test ran"}
    if outcome["status"] == "failed":
        outcome["end_of_log"] = log.read_text(encoding="utf-8", errors="replace").splitlines()[-20:]
    return outcome


def run_together(stages: Sequence[Stage], work: Path, deadline: float) -> list[dict[str, Any]]:
    stop = threading.Event()
    with ThreadPoolExecutor(len(stages)) as pool:
        try:
            return list(pool.map(partial(run_stage, work=work, deadline=deadline, stop=stop), stages))
        finally:
            stop.set()  # Ctrl-C reaches this thread alone


def rounds(stages: Sequence[Stage]) -> list[list[Stage]]:
    """The stages in order, with those that run at the same time in one list."""
    groups: list[list[Stage]] = []
    for stage in stages:
        if stage.concurrent and groups and groups[-1][-1].concurrent:
            groups[-1].append(stage)
        else:
            groups.append([stage])
    return groups


def prove(
    stages: Sequence[Stage], only: Sequence[str], work: Path, out: Path, seconds: float, gpu: str
) -> bool:
    """Runs the stages named in `only` within `seconds`, and rewrites `out` after each. True if all passed."""
    chosen = [stage for stage in stages if stage.name in only]
    outcomes: dict[str, dict[str, Any]] = {
        stage.name: {"status": "skipped", "reason": "not reached" if stage in chosen else NOT_ASKED_FOR}
        for stage in stages
    }
    deadline = time.monotonic()
    weights = [max(stage.time_weight for stage in group) for group in rounds(chosen)]
    for group, weight in zip(rounds(chosen), weights, strict=True):
        print(", ".join(stage.name for stage in group), "...", flush=True)
        deadline += seconds * weight / sum(weights)
        for stage, outcome in zip(group, run_together(group, work, deadline), strict=True):
            outcomes[stage.name] = outcome
            for line in outcome.get("end_of_log", []):
                print(f"    {line}")
            print(summary(stage.name, outcome), flush=True)

        # With the benchmark's report at its top level, the file is one that tilefuse.bench.load_report reads.
        report = read_report(work / "benchmark.json")
        if training := read_report(work / "training.json"):
            report["training"] = training
        proved = all(x["status"] == "passed" for x in outcomes.values())
        temporary = out.with_name(f"{out.name}.draft")
        record = {"gpu": gpu, "proved": proved, "stages": outcomes} | report
        temporary.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        temporary.replace(out)
    print("", *(summary(*item) for item in outcomes.items()), f"Results: {out}", f"Logs: {work}", sep="\n")
    return all(outcomes[stage.name]["status"] == "passed" for stage in chosen)


def read_report(path: Path) -> dict[str, Any]:
    """Empty if its stage has not run, or was stopped while it wrote."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return {}


def summary(name: str, outcome: dict[str, Any]) -> str:
    counts = ", ".join(f"{count} {kind}" for kind, count in outcome.get("tests", {}).items() if count)
    details = "; ".join(filter(None, [outcome.get("reason"), counts and f"tests: {counts}"]))
    return f"{name}: {outcome['status']}" + (f" ({details})" if details else "")


def find_gpu() -> tuple[str, int]:
    """The GPU's name and its memory in bytes."""
    if not importlib.util.find_spec("torch"):
        sys.exit("gpu_proof needs PyTorch, which this Python lacks. Nothing was run.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"gpu_proof needs a CUDA GPU, and PyTorch {torch.__version__} sees none. Nothing was run.")
    properties = torch.cuda.get_device_properties(0)
    return properties.name, properties.total_memory


def main() -> int:
    work = ROOT / "build" / "gpu-proof"
    names = [stage.name for stage in plan(work, workers=1)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=ROOT / "benchmarks/results/gpu.json", help="the results file"
    )
    parser.add_argument("--minutes", type=float, default=9.5, help="for all stages together (default: 9.5)")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the build, and these stages")
    options = parser.parse_args()
    if not 0 < options.minutes < float("inf"):
        parser.error(f"--minutes must be positive and finite; got {options.minutes}")
    if options.out.is_dir():
        parser.error(f"--out must name a file, and {options.out} is a folder")

    gpu, memory = find_gpu()
    if not importlib.util.find_spec("xdist"):
        print("pytest-xdist is not installed, so the tests compile on one core and will need more --minutes.")
    copy_package(work)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    workers = max(1, min(len(os.sched_getaffinity(0)), memory // WORKER_BYTES))
    passed = prove(
        plan(work, workers), ["build", *options.only], work, options.out, options.minutes * 60, gpu
    )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
