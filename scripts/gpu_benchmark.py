"""The last stage of gpu_proof.py. It saves after each op, so that a time limit keeps those that are done."""

import json
import sys
from pathlib import Path

from tilefuse import bench

SECONDS_A_CONTENDER = 0.3


def main(out: Path) -> int:
    cases = bench.select_cases("cuda")
    # The ops with a speed to reach come first.
    ops = dict.fromkeys(case.op for case in sorted(cases, key=lambda case: case.target is None))
    results: list[bench.Result] = []
    for op in ops:
        results += bench.run_cases(device="cuda", only=[op], seconds=SECONDS_A_CONTENDER, on_start=print)
        draft = out.with_suffix(".draft")
        draft.write_text(json.dumps(bench.report(results)), encoding="utf-8")
        draft.replace(out)
    print(bench.markdown(bench.report(results)))
    return int(any(result.faulty for result in results))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
