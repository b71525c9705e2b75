"""What each method's tiny preset learns in a few minutes, compared with the untrained encoder.

python -m benchmarks.learning --data PATH [--runs FOLDER] [METHOD ...]
"""

import argparse
import json
from pathlib import Path

from benchmarks.tables import table
from tilefuse.bench.machine import describe_machine
from tilefuse.cli.heap import freed_memory_kept
from tilefuse.evaluation import evaluate
from tilefuse.methods import settings_for
from tilefuse.training import pretrain

MINUTES = {"simclr": 5, "moco": 4, "mae": 4, "dino": 10, "dinov2": 10}
PROTOCOLS = ("knn", "linear")
RESULTS = Path(__file__).with_name("results") / "learning.json"


def measure(method: str, data: str, runs: Path) -> dict:
    with freed_memory_kept():  # as `tilefuse train` does
        run = pretrain(method, data, runs / method, minutes=MINUTES[method], resume=True)
    scores = {protocol: evaluate(runs / method, data, protocol) for protocol in PROTOCOLS}
    return {
        "machine": describe_machine(),
        "minutes": MINUTES[method],
        "steps": run.steps,
        "images_per_second": run.images_per_second,
        **{
            protocol: {"untrained": score["untrained"]["top1"], "trained": score["top1"]}
            for protocol, score in scores.items()
        },
    }


def markdown(results: dict) -> str:
    rows = []
    for method, result in results.items():
        names = f"`{method}`", f"`{settings_for(method).encoder}`"
        effort = result["minutes"], result["steps"], f"{result['images_per_second']:.0f}"
        scores = ["{untrained:.1f} → **{trained:.1f}**".format(**result[protocol]) for protocol in PROTOCOLS]
        rows.append([*names, *effort, *scores])
    return table(["method", "encoder", "minutes", "steps", "images/s", "kNN", "linear"], rows, words=(0, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("methods", nargs="*", metavar="METHOD", help="by default all")
    parser.add_argument("--data", required=True, help="labelled images, as for tilefuse eval")
    parser.add_argument("--runs", type=Path, default="build/learning", help="a run found here is reused")
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - set(MINUTES):
        parser.error(f"there is no method {unknown.pop()!r}; choose from {', '.join(MINUTES)}")

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for method in arguments.methods or MINUTES:
        results[method] = measure(method, arguments.data, arguments.runs)
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    print(markdown(results))


if __name__ == "__main__":
    main()
