import os
import sys
import time

import pytest

from benchmarks.steps.trial import prepare_to_fork, run_trial
from tests.support.process import output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")
SIZE = 128 << 20


def print_peak():
    def steps():
        yield from range(3)  # the warm-up's two and the timed one
        if os.fork() == 0:
            held = b"x" * SIZE
            time.sleep(0.5)
            os._exit(len(held) != SIZE)
        os.wait()
        yield from range(2)

    prepare_to_fork(os.sched_getaffinity(0))
    print(run_trial(steps, threads=1, seconds=0, burst=1, with_memory=True)[1])


def test_a_trial_counts_a_workers_memory():
    # In a new process, because this one holds earlier tests' garbage and children.
    peak = int(output_of("from tests.benchmarks.test_trial import print_peak; print_peak()"))
    assert 0.9 * SIZE < peak < 1.5 * SIZE


def test_a_trial_that_fails_gives_no_figure():
    with pytest.raises(RuntimeError, match="a trial ended with status 1"):
        run_trial(lambda: (1 / 0 for _ in range(9)), threads=1, seconds=0, burst=1, with_memory=False)
