import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from tests.support.process import ROOT
from tests.training import sharded
from tests.training.toy import IMAGES, PRESETS, log_of, outcome, run
from tilefuse.training import Recipe
from tilefuse.training.distributed import _backend


def launch_two_ranks(module, folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = subprocess.run(
        [*torchrun, *loopback, "-m", module, folder],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert launch.returncode == 0, launch.stderr
    return launch


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_two_ranks_under_torchrun_train_checkpoint_and_resume(tmp_path):
    launch = launch_two_ranks("tests.training.two_ranks", tmp_path)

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
    sharded.check(tmp_path)

    ddp, fsdp = (load_file(tmp_path / f"distill-{x}/encoder/model.safetensors") for x in ("ddp", "fsdp"))
    torch.testing.assert_close(fsdp, ddp, rtol=1e-3, atol=1e-3)
    assert "knn" in log_of(tmp_path / "distill-fsdp")[-1]
    targets = load_file(tmp_path / "distill-ddp/targets.safetensors")["targets"]
    assert len(targets.unique(dim=0)) == len(IMAGES)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="not run: needs two GPUs")
def test_two_gpus_shard_and_gather_rows_without_waiting(tmp_path):
    launch_two_ranks("tests.training.two_gpus", tmp_path)
    for name in sharded.METHODS:
        fsdp, ddp = ([x["loss"] for x in log_of(tmp_path / f"{name}-{kind}")] for kind in ("fsdp", "ddp"))
        assert fsdp == pytest.approx(ddp, rel=1e-2)  # convolutions use TF32


def test_fsdp_needs_several_ranks(out):
    with pytest.raises(ValueError, match=r"fsdp shards .* there is only one"):
        run(out, fsdp=True)
    assert not out.exists()


def test_fsdp_refuses_fp16_and_scalar_parameters():
    from tilefuse.training.fsdp import check_shardable

    method, recipe = PRESETS["tiny"].build(), Recipe(1, 0.1)
    with pytest.raises(ValueError, match="fsdp cannot train in fp16"):
        check_shardable(method, recipe, "fp16")
    method.scale = torch.nn.Parameter(torch.tensor(1.0))
    with pytest.raises(ValueError, match="fsdp cannot shard scale, which is a scalar"):
        check_shardable(method, recipe, "bf16")


def test_gloo_joins_nccl_where_it_can_reach_the_other_ranks(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    gpu, both = torch.device("cuda"), "cpu:gloo,cuda:nccl"
    assert _backend(gpu) is None
    for name, value in {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert (_backend(gpu), _backend(torch.device("cpu"))) == (both, None)
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert _backend(gpu) is None
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert _backend(gpu) == both
