import pytest
import torch

from tilefuse.training.distributed import distributed_context
from tilefuse.utils.devices import find_device, has_fast_bfloat16


@pytest.fixture
def two_gpus(monkeypatch):
    """A Turing and an Ampere."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(7, 5), (8, 6)][device.index])


def test_a_name_finds_its_gpu_and_that_gpu_decides_on_bfloat16(two_gpus):
    found = [find_device(name) for name in ("auto", "cpu", "cuda:0", torch.device("cuda:1"))]
    assert list(map(str, found)) == ["cuda", "cpu", "cuda:0", "cuda:1"]
    assert [has_fast_bfloat16(device) for device in found[2:]] == [False, True]
    with pytest.raises(ValueError, match="'cuda:1'; got 'cuda:2'"):
        find_device("cuda:2")


def test_torchruns_ranks_may_not_all_take_one_gpu(two_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(ValueError, match="each rank takes its own"), distributed_context("cuda:1"):
        pass
