"""Times every op against eager PyTorch at small, wide and odd sizes, in several settings.

python -m benchmarks.sweep [--ops OP ...] [--settings NAME ...] [--seconds S] [--markdown FILE]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from benchmarks.tables import table
from tilefuse.bench.allocator import pages_kept
from tilefuse.bench.runner import run_case
from tilefuse.opinfo import op_infos
from tilefuse.opinfo.core import Case

# (batch, width)
SIZES = [(8, 16), (8, 128), (8, 2048), (37, 50), (64, 256), (64, 2048), (261, 16), (261, 131), (261, 1031)]

# Row label -> the case for a batch and a width.
CASES: dict[str, Callable[[int, int], Case]] = {
    label: case
    for info in op_infos(first=["nt_xent", "info_nce", "clip_loss"])
    for label, case in info.sweep.items()
}

# The environment of each setting's process. AVX2 caps PyTorch and its libraries too.
SETTINGS: dict[str, dict[str, str]] = {
    "float32": {},
    "no gradient": {},
    "bfloat16": {},
    "one thread": {"OMP_NUM_THREADS": "1"},
    "AVX2": {
        "TILEFUSE_ISA": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
    },
}

Ratios = dict[str, list[float]]  # by op, one for each of SIZES


def ratio(case: Case, setting: str, seconds: float) -> float:
    """The fastest eager peer's time over ours."""
    arguments = case.arguments
    case = replace(case, peers=[peer for peer in case.peers if peer.eager])
    if setting == "bfloat16":
        case = replace(case, dtype=case.dtype or torch.bfloat16)
    if setting == "no gradient":
        detached = lambda inputs: tree_map_only(torch.Tensor, torch.Tensor.detach, arguments(inputs))  # noqa: E731
        case = replace(case, arguments=detached)
    result = run_case(case, torch.device("cpu"), seconds=seconds, time_alone=True)
    for contender in result.contenders:
        if contender.absence:
            print(f"{case}, {setting}: {contender.name}: {contender.absence}", file=sys.stderr)
    return result.ratio or float("nan")


def in_new_process(setting: str, ops: list[str], seconds: float) -> Ratios:
    command = [
        sys.executable,
        "-m",
        __spec__.name,
        "--worker",
        setting,
        f"--seconds={seconds}",
        "--ops",
        *ops,
    ]
    run = subprocess.run(command, env=os.environ | SETTINGS[setting], stdout=subprocess.PIPE, check=True)
    return json.loads(run.stdout)


def table_of(setting: str, ratios: Ratios) -> str:
    rows = [[op, *(f"{x:.2f}" if x >= 1 else f"**{x:.2f}**" for x in row)] for op, row in ratios.items()]
    return table([setting, *(f"{b}×{w}" for b, w in SIZES)], rows) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seconds", type=float, default=0.1, help="for each contender at each size")
    parser.add_argument("--markdown", type=Path)
    parser.add_argument("--worker", help=argparse.SUPPRESS)  # the setting that this process measures
    options = parser.parse_args()
    if options.worker:
        rows = {op: [CASES[op](*size) for size in SIZES] for op in options.ops}
        ratios = {op: [ratio(case, options.worker, options.seconds) for case in rows[op]] for op in rows}
        print(json.dumps(ratios))
        return

    tables, all_ratios = [], []
    for setting in options.settings:
        ratios = in_new_process(setting, options.ops, options.seconds)
        all_ratios += [x for row in ratios.values() for x in row]
        tables.append(table_of(setting, ratios))
        print(tables[-1], flush=True)
    measured = [x for x in all_ratios if x > 0]
    with pages_kept() as allocator:  # only for its name: `run_case` used it in each worker
        summary = (
            f"The fastest eager peer's time over ours, by batch × width ({allocator}). Of {len(all_ratios)} "
            f"cases, {len(measured)} were timed: the median is {statistics.median(measured):.2f}, the least "
            f"{min(measured):.2f}, and {sum(x < 1 for x in measured)} are under 1.\n"
        )
    print(summary)
    if options.markdown:
        options.markdown.write_text("\n".join([summary, *tables]))


if __name__ == "__main__":
    main()
