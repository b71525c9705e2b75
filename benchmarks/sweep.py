"""Every op beside eager PyTorch, away from the benchmark's sizes: small, wide and odd, in several settings.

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
from tilefuse.bench import cases
from tilefuse.bench.allocator import pages_kept
from tilefuse.bench.case import Case
from tilefuse.bench.cases.vit import Vit
from tilefuse.bench.runner import run_case

# (batch, width)
SIZES = [(8, 16), (8, 128), (8, 2048), (37, 50), (64, 256), (64, 2048), (261, 16), (261, 131), (261, 1031)]
PATCHES = {16: 2, 50: 4, 128: 7, 131: 7, 256: 8, 1031: 14, 2048: 16}  # by width

# Each op's case for a batch and a width. Its other sizes follow from those.
CASES: dict[str, Callable[[int, int], Case]] = {
    "nt_xent": lambda b, w: cases.nt_xent.case("cpu", b, width=w),
    "info_nce": lambda b, w: cases.info_nce.case("cpu", b, 16 * b, width=w),
    "clip_loss": lambda b, w: cases.clip_loss.case("cpu", b, width=w),
    "affinity_readout": lambda b, w: cases.affinity_readout.case("cpu", 2, 3 * b, b, width=w),
    "masked_mse": lambda b, w: cases.masked_mse.case("cpu", b, vit=Vit(5, PATCHES[w])),
    "gather_tokens": lambda b, w: cases.gather_tokens.case("cpu", b, vit=Vit(5, width=w)),
    "embed_visible": lambda b, w: cases.embed_visible.case("cpu", b, vit=Vit(5, PATCHES[w], w)),
    "scatter_tokens": lambda b, w: cases.scatter_tokens.case("cpu", b, vit=Vit(5, width=w)),
    "poly": lambda b, w: cases.poly.case("cpu", b, w),
    "dual_stream": lambda b, w: cases.dual_stream.case("cpu", b, (8, w, 16)),
    "dual_stream, wide input": lambda b, w: cases.dual_stream.case("cpu", b, (w, 24, 24)),
    "dino_loss": lambda b, w: cases.dino_loss.case("cpu", b, w),
    "dino_head_loss": lambda b, w: cases.dino_head_loss.case("cpu", b, 256, width=w),
    "ibot_loss": lambda b, w: cases.ibot_loss.case("cpu", b, w),
    "ibot_head_loss": lambda b, w: cases.ibot_head_loss.case("cpu", b, 256, width=w),
    "koleo": lambda b, w: cases.koleo.case("cpu", b, width=w),
    "sinkhorn": lambda b, w: cases.sinkhorn.case("cpu", b, w),
    "ema_update_": lambda b, w: cases.ema_update.case("cpu", max(w // 8, 4), 1 + b // 32),
    "knn": lambda b, w: cases.knn.case("cpu", b, 16 * b, width=w),
    "propagate_labels": lambda b, w: cases.propagate_labels.case("cpu", 5, 4, b // 4, 4, width=w),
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
        detached = lambda draw: tree_map_only(torch.Tensor, torch.Tensor.detach, arguments(draw))  # noqa: E731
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
        "--here",
        setting,
        "--seconds",
        str(seconds),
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
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        rows = {op: [CASES[op](*size) for size in SIZES] for op in options.ops}
        ratios = {op: [ratio(case, options.here, options.seconds) for case in rows[op]] for op in rows}
        print(json.dumps(ratios))
        return

    tables, everything = [], []
    for setting in options.settings:
        ratios = in_new_process(setting, options.ops, options.seconds)
        everything += [x for row in ratios.values() for x in row]
        tables.append(table_of(setting, ratios))
        print(tables[-1], flush=True)
    measured = [x for x in everything if x > 0]
    with pages_kept() as allocator:  # as `run_case` had it in each setting's process
        summary = (
            f"The fastest eager peer's time over ours, by batch × width ({allocator}). Of {len(everything)} "
            f"cases, {len(measured)} were timed: the median is {statistics.median(measured):.2f}, the least "
            f"{min(measured):.2f}, and {sum(x < 1 for x in measured)} are under 1.\n"
        )
    print(summary)
    if options.markdown:
        options.markdown.write_text("\n".join([summary, *tables]))


if __name__ == "__main__":
    main()
