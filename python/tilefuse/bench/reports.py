"""A run as JSON: its results, and the machine that gave them."""

import datetime
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tilefuse.bench.machine import describe_machine
from tilefuse.bench.results import Measurement, Result
from tilefuse.opinfo.core import Target

Report = dict[str, Any]

# Properties of `Result`. They are saved for readers of the file, and recomputed on loading.
_DERIVED = ("ratio", "ratios", "kernel_ratio", "absent_peers", "ceiling_share", "met")


def report(results: Sequence[Result]) -> Report:
    """Bundles results with the date and a description of this machine, ready for `json.dumps`.

    Example:
        >>> from tilefuse.bench import Measurement, Result, report
        >>> ours, eager = Measurement("tilefuse", seconds=0.25), Measurement("eager", seconds=1.0)
        >>> run = report([Result("poly", "B=8", "cpu", "float32", ours, [eager])])
        >>> list(run), run["results"][0]["ratio"]
        (['date', 'machine', 'results'], 4.0)
    """
    return {
        "date": datetime.date.today().isoformat(),
        "machine": describe_machine(),
        "results": [asdict(x) | {name: getattr(x, name) for name in _DERIVED} for x in results],
    }


def results_of(report: Report) -> list[Result]:
    results = []
    for entry in report["results"]:
        fields = {name: value for name, value in entry.items() if name not in _DERIVED}
        fields["ours"] = Measurement(**entry["ours"])
        fields["peers"] = [Measurement(**peer) for peer in entry["peers"]]
        fields["target"] = entry["target"] and Target(**entry["target"])
        results.append(Result(**fields))
    return results


def caption(report: Report) -> str:
    """Where and how a run was made, in one line."""
    machine, results = report["machine"], results_of(report)
    versions, device = machine["versions"], torch.device(results[0].device)
    if device.type == "cuda":
        parts = [machine["gpus"][device.index or 0], f"Triton {versions['triton']}"]
    else:
        threads = f"{machine['threads']} thread{'s' * (machine['threads'] != 1)}"
        huge_pages = machine["huge_pages"] and f"huge pages: {machine['huge_pages']}"
        parts = [machine["cpu"], threads, machine["instruction_set"], huge_pages]
        parts += dict.fromkeys(x.allocator for x in results if x.ours.seconds)
    parts += dict.fromkeys(x.precision for x in results)
    forced = machine["forced_backend"] and f"back end forced to {machine['forced_backend']}"
    parts += [f"torch {versions['torch']}", f"tilefuse {versions['tilefuse']}", forced]
    return ", ".join(filter(None, [*parts, report["date"]]))


def load_report(path: Path) -> Report:
    """Reads a report that was saved as JSON, such as by `tilefuse bench --json`.

    Raises:
        ValueError: the file is not a benchmark report.

    Example:
        >>> import json
        >>> from pathlib import Path
        >>> from tilefuse.bench import Measurement, Result, load_report, report
        >>> result = Result("poly", "B=8", "cpu", "float32", Measurement("tilefuse", seconds=0.25))
        >>> _ = Path("run.json").write_text(json.dumps(report([result])))
        >>> load_report(Path("run.json"))["results"][0]["op"]
        'poly'
    """
    try:
        loaded = json.loads(path.read_text(encoding="utf-8"))
        caption(loaded)  # validates: it reads the machine and every result
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is not a benchmark report ({type(error).__name__}: {error})") from error
    return loaded
