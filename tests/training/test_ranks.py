import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from tests.support.process import ROOT
from tests.training.toy import outcome


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_two_ranks_under_torchrun_train_checkpoint_and_resume(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = subprocess.run(
        [*torchrun, *loopback, "-m", "tests.training.two_ranks", tmp_path],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert launch.returncode == 0, launch.stderr

    for name in ("toy", "moco"):
        assert outcome(tmp_path / f"{name}-resumed") == outcome(tmp_path / name)
    for once in ("Resuming after step 3", "Resuming after step 1", "Next, "):
        assert launch.stdout.count(once) == 1
    saved = load_file(tmp_path / "toy/checkpoint.safetensors")
    assert not torch.equal(saved["rank1/center"], saved["method/center"])
    assert "rank1/steps" not in saved
    # The ranks share one clock, and only the first writes.
    assert (tmp_path / "progress0.txt").read_text() == (tmp_path / "progress1.txt").read_text()
    assert (tmp_path / "timed/encoder").exists()
    assert not (tmp_path / "unseen").exists()
