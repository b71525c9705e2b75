"""The last stage of gpu_proof.py. It saves after each case, so a time limit keeps those that are done."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import torch

from tilefuse import bench
from tilefuse.bench.reports import results_of
from tilefuse.opinfo.core import Case, Target

SECONDS_PER_CONTENDER = 0.15  # for its loop, and as much again for its kernels
PARITY = Target(ratio=1)  # what every case with a peer should reach


def in_order(cases: list[Case]) -> list[Case]:
    """First the cases that should beat their peers, then those with other targets of their own.

    The rest go round-robin by op, so that a run that is cut short has covered every op.
    """
    seen: Counter[str] = Counter()

    def priority(case: Case) -> tuple[int, int]:
        if case.target not in (None, PARITY):
            return (0 if (case.target.ratio or 1) > 1 else 1), 0
        seen[case.op] += 1
        return 2, seen[case.op]

    return sorted(cases, key=priority)


def main(command_line: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the report, as JSON")
    parser.add_argument("--resume", action="store_true", help="skip the cases that the report already has")
    options = parser.parse_args(command_line)
    results = results_of(bench.load_report(options.out)) if options.resume and options.out.exists() else []
    done = {result.title for result in results}
    for case in in_order(bench.select_cases("cuda")):
        if str(case) in done:
            continue
        print(case, flush=True)
        results.append(bench.run_case(case, torch.device("cuda"), seconds=SECONDS_PER_CONTENDER))
        temporary = options.out.with_suffix(".draft")
        temporary.write_text(json.dumps(bench.report(results)), encoding="utf-8")
        temporary.replace(options.out)
    print(bench.markdown(bench.report(results)))
    return int(any(result.faulty for result in results))


if __name__ == "__main__":
    sys.exit(main())
