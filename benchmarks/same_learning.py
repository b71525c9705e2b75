"""Whether short runs of the tiny presets learn what they did in an earlier release, and with each option.

pip install --no-deps --target OLD PATH_OF_THAT_RELEASE
python -m benchmarks.same_learning --baseline OLD --data PATH [--markdown FILE]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.tables import table

# (method, steps, settings, options of Trainer that get a run of their own)
CASES = [
    ("dino", 100, {}, {}),
    ("dinov2", 200, {"drop_path": 0.3, "encoder": "vit_32px"}, {}),
    ("simclr", 100, {"optimizer": "lars", "learning_rate": 4.0}, {"micro_batch": 32}),
    ("mae", 400, {}, {"compile": True, "activation_checkpointing": True, "micro_batch": 32}),
]


def train_and_score(method: str, steps: int, settings: dict, options: dict, data: str) -> dict:
    from tilefuse.evaluation import evaluate
    from tilefuse.training import pretrain

    with tempfile.TemporaryDirectory() as out:
        common = {"steps": steps, "settings": settings, "device": "cpu", "precision": "fp32"}
        pretrain(method, data, out, **common, **options)
        log = [json.loads(line) for line in Path(out, "log.jsonl").read_text().splitlines()]
        score = evaluate(out, data, "knn", untrained=False)
    return {"loss": sum(entry["loss"] for entry in log[-20:]) / 20, "knn": score["top1"]}


def in_subprocess(job: tuple, baseline: Path | None) -> str:
    """On one thread, so that the jobs can share the cores."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({"PYTHONPATH": str(baseline)} if baseline else {})
    code = f"from benchmarks.same_learning import *; print(json.dumps(train_and_score(*{job!r})))"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    print(output, file=sys.stderr)
    return "{loss:.3f}, {knn:.1f}".format(**json.loads(output.splitlines()[-1]))


def _listed(values: dict) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", type=Path, required=True, help="the folder that holds its tilefuse/")
    parser.add_argument("--data", required=True, help="labelled images, as for tilefuse eval")
    parser.add_argument("--markdown", type=Path, help="also write the table to this file")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        pending = [
            [
                pool.submit(in_subprocess, (*case, chosen, arguments.data), baseline)
                for chosen, baseline in [({}, arguments.baseline), ({}, None), (options, None)][
                    : 2 + bool(options)
                ]
            ]
            for *case, options in CASES
        ]
    rows = [
        [
            f"`{method}` {_listed(settings)}".strip(),
            steps,
            *[*(x.result() for x in runs), ""][:3],
            _listed(options),
        ]
        for (method, steps, settings, options), runs in zip(CASES, pending, strict=True)
    ]
    text = "Each cell is the mean loss of the last 20 steps, and the kNN accuracy in percent.\n\n"
    text += table(
        ["preset", "steps", "earlier release", "now", "with options", "options"], rows, words=(0, 5)
    )
    print(text)
    if arguments.markdown:
        arguments.markdown.write_text(text + "\n")


if __name__ == "__main__":
    main()
