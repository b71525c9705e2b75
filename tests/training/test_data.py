"""A run's batches: their seeds, the cache, and their way to the device."""

import contextlib
import itertools

import pytest
import torch
from PIL import Image

from tests.data.samples import noise
from tests.training.toy import outcome, run, send
from tilefuse.data import training_batches
from tilefuse.training.config import check_length, resolve_config
from tilefuse.training.data import TrainingData
from tilefuse.training.distributed import distributed_context


@pytest.fixture
def files(tmp_path):
    (tmp_path / "data").mkdir()
    for number, pixels in enumerate(noise(24, 12, 16, 3)):
        Image.fromarray(pixels).save(tmp_path / f"data/{number}.jpg")
    return tmp_path / "data"


@contextlib.contextmanager
def _training_data(source, device):
    config = resolve_config("toy", None, {}, check_length(None, 9, None), 0, None)
    with distributed_context(device) as distributed:
        yield TrainingData(source, config, distributed, None)


def _steps(data, start, count, workers):
    """Each step's batch, and what it draws for its views and for dropout."""
    with contextlib.closing(data.batches(start, workers)) as batches:
        return [
            (batch, torch.rand(2, generator=generator), torch.rand(2))
            for batch, generator in itertools.islice(batches, count)
        ]


def test_a_step_is_the_same_with_workers_and_with_the_cache(files, tmp_path):
    said = []
    with _training_data(files, "cpu") as data:
        expected = _steps(data, 0, 7, workers=0)
        torch.testing.assert_close(_steps(data, 2, 5, workers=1), expected[2:], rtol=0, atol=0)
        data.use_cache(tmp_path / "cache", said.append)
        torch.testing.assert_close(_steps(data, 0, 7, workers=2), expected, rtol=0, atol=0)
    (file,) = (tmp_path / "cache").iterdir()
    assert said == [f"The cache of 24 images at 9 pixels takes 6.7 kB: {file}"]
    assert any(file.read_bytes())


def test_a_run_with_a_cache_resumes_exactly_and_counts_unreadable_files(files, tmp_path, out, events):
    (files / "3.jpg").write_bytes(b"")
    run(tmp_path / "plain", files, workers=0)
    events[2] = send()
    with pytest.raises(KeyboardInterrupt):
        run(out, files, workers=1, cache=tmp_path / "cache")
    events.clear()
    assert run(out, files, workers=1, cache=tmp_path / "cache", resume=True).unreadable == 1
    assert outcome(out) == outcome(tmp_path / "plain")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(("in_memory", "workers"), [(True, 0), (False, 0), (False, 2)])
def test_batches_reach_a_busy_gpu_intact_and_without_waiting(files, in_memory, workers, caplog):
    with _training_data(noise(24, 12, 16, 3) if in_memory else files, "cuda") as data:
        plain = training_batches(data.images, 8, side=data.record["side"], seed=0, workers=0)
        matrix, seen = torch.ones(4096, 4096, device="cuda"), []
        with contextlib.closing(data.batches(0, workers)) as batches:
            try:
                torch.cuda.set_sync_debug_mode("error")
                for batch, _ in itertools.islice(batches, 30):
                    matrix @ matrix  # the GPU falls behind, and reads a batch after the host has freed it
                    seen.append(tuple(x.clone() for x in batch))
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert all(x.is_cuda for batch in seen for x in batch)
    torch.testing.assert_close(seen, list(itertools.islice(plain, 30)), rtol=0, atol=0, check_device=False)
    assert "side stream" not in caplog.text
