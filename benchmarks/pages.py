"""How much of the memory-bound ops' speed comes from kept pages and from huge pages. For Linux.

python benchmarks/pages.py
"""

import ctypes
import statistics
from functools import partial

import torch

from tilefuse import _C
from tilefuse.bench import select_cases
from tilefuse.bench.timing import clock, settle_allocator
from tilefuse.bench.workload import Workload

OPS = ["masked_mse", "gather_tokens", "scatter_tokens", "dino_loss"]
CPU = torch.device("cpu")
PR_SET_THP_DISABLE = 41
ROUNDS = 9


def allocate(*, kept: bool, huge: bool) -> None:
    _C.keep_pages(0)
    _C.keep_pages(256 << 20 if kept else 0)
    if ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, int(not huge), 0, 0, 0):
        raise OSError("this system cannot turn huge pages off")


MODES = {
    "kept pages (the default)": partial(allocate, kept=True, huge=True),
    "fresh huge pages": partial(allocate, kept=False, huge=True),
    "fresh small pages": partial(allocate, kept=False, huge=False),
}


def main() -> None:
    settle_allocator()
    print("| op |", " | ".join(MODES), "|\n| --- |" + " ---: |" * len(MODES))
    for case in select_cases("cpu", only=OPS, quick=False):
        step = Workload(case, CPU).ours
        samples: dict[str, list[float]] = {name: [] for name in MODES}
        for _ in range(ROUNDS):
            for name, select in MODES.items():
                select()
                step()
                samples[name].append(clock(step, 3, CPU))
        cells = (f"{1e3 * statistics.median(times):.1f} ms" for times in samples.values())
        print(f"| `{case.op}` |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
