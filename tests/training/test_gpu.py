"""Every method on a CUDA GPU. They lie outside tests/gpu, which needs none of the `train` extra."""

import math

import pytest
import torch

from tests.methods import small
from tests.support.pans import write_video
from tilefuse.encoders import creation, load_encoder, untrained_twin
from tilefuse.methods import METHODS
from tilefuse.training import Recipe, pretrain
from tilefuse.training.step import TrainStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", METHODS)
def test_a_run_trains_its_encoder_and_exports_it(name, precision, tmp_path, out, monkeypatch):
    for encoder, recipe in small.ENCODERS.items():
        monkeypatch.setitem(creation.SMALL, encoder, recipe)
    data = write_video(tmp_path / "pan.mkv", 12) if name == "video-color" else small.batch(count=16)[0]
    settings = {"image_size": 16, "batch_size": 8} | small.OPTIONS[name] | small.offline(name)
    # fp16 may skip its first steps, while it finds its scale.
    run = pretrain(name, data, out, settings=settings, steps=24, device="cuda", precision=precision)
    encoder = load_encoder(run.encoder)
    assert math.isfinite(run.loss)
    assert encoder(torch.rand(2, 3, 16, 16)).isfinite().all()
    assert not all(map(torch.equal, encoder.parameters(), untrained_twin(encoder, 0).parameters()))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", METHODS)
def test_a_step_never_waits_for_the_gpu(name):
    method = small.build(name).to("cuda")
    train_step, generator = TrainStep(method, Recipe(2, 0.01)), torch.Generator("cuda")
    samples = tuple(x.to("cuda") for x in small.samples_for(method))
    try:
        for step, mode in enumerate(["default", "error"]):  # the first compiles kernels and fits a palette
            torch.cuda.set_sync_debug_mode(mode)
            train_step.begin(step, step / 2)
            loss = train_step.backward(samples, generator)
            train_step.clip()
            train_step.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
