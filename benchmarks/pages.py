"""How page reuse and huge pages affect the memory-bound ops and eager PyTorch. Needs Linux.

python -m benchmarks.pages [--markdown FILE]
"""

import argparse
import contextlib
import ctypes
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.tables import table
from tilefuse import _C
from tilefuse.backends.native import runtime
from tilefuse.bench import select_cases
from tilefuse.bench.allocator import pages_kept
from tilefuse.bench.results import OURS
from tilefuse.bench.timing import time_steps
from tilefuse.bench.workload import Workload
from tilefuse.opinfo.core.peers import EAGER

OPS = ["masked_mse", "gather_tokens", "scatter_tokens", "dino_loss"]
CPU = torch.device("cpu")
PR_SET_THP_DISABLE = 41
SECONDS = 0.5

MODES = {  # name -> (kept, huge)
    "kept huge pages": (True, True),
    "kept small pages": (True, False),
    "fresh small pages": (False, False),
}


@contextlib.contextmanager
def pages(kept: bool, huge: bool) -> Iterator[None]:
    """The same kind of pages for our outputs and for PyTorch's tensors."""
    prctl = ctypes.CDLL(None).prctl
    if prctl(PR_SET_THP_DISABLE, int(not huge), 0, 0, 0):
        raise OSError("this system cannot turn huge pages off")
    runtime.release_pages()
    limit = _C.keep_pages(256 << 20 if kept else 0)
    try:
        with pages_kept(huge=huge) if kept else contextlib.nullcontext():
            yield
    finally:
        _C.keep_pages(limit)
        prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--markdown", type=Path)
    options = parser.parse_args()
    cases = select_cases("cpu", only=OPS)
    seconds: dict[tuple[str, str], list[float]] = {}  # (op, contender) -> a time for each of MODES
    # Fresh pages come first: afterwards, tensors would find kept pages in the heap's free blocks.
    for mode in reversed(MODES.values()):
        for case in cases:
            workload = Workload(case, CPU)
            (eager,) = (peer for peer in case.peers if peer.name == EAGER)
            steps = {OURS: workload.ours, EAGER: workload.peer_step(eager)}
            with pages(*mode):
                samples = time_steps(steps, CPU, SECONDS)
            for name, times in samples.items():
                seconds.setdefault((case.op, name), []).insert(0, statistics.median(times))
    rows = [
        [f"`{op}`", name, *(f"{time / seconds[op, OURS][0]:.2f}" for time in times)]
        for (op, name), times in seconds.items()
    ]
    text = "Times as multiples of ours with kept huge pages.\n\n"
    text += table(["op", "contender", *MODES], rows, words=(0, 1))
    print(text)
    if options.markdown:
        options.markdown.write_text(text + "\n")


if __name__ == "__main__":
    main()
