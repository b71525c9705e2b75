"""How the `base` presets follow the batch size, the image size and the data."""

import json

import pytest
import torch

from tests.methods import small
from tilefuse.methods import METHODS, settings_for
from tilefuse.methods.defaults import for_data
from tilefuse.training import pretrain

BASE = ("simclr", "moco", "mae", "dino", "dinov2", "distill")


@pytest.mark.parametrize("name", BASE)
def test_the_rate_follows_the_batch_size_unless_it_is_given(name):
    preset = settings_for(name, "base")
    assert (preset, preset.image_size) == (METHODS[name]["base"], 224)
    larger = 4 * preset.batch_size
    assert settings_for(name, "base", batch_size=larger).learning_rate == pytest.approx(
        2 * preset.learning_rate
    )
    assert settings_for(name, "base", batch_size=larger, learning_rate=0.5).learning_rate == 0.5


@pytest.mark.parametrize(
    ("name", "size", "local"), [("dino", 64, 32), ("dino", 448, 192), ("dinov2", 140, 56)]
)
def test_the_crops_follow_the_image_size(name, size, local):
    settings = settings_for(name, "base", image_size=size)
    assert (settings.local_size, settings.blur) == (local, float(size >= 96))
    assert settings_for("simclr", "base", image_size=32).crop_scale == (0.32, 1.0)


@pytest.mark.parametrize(
    ("count", "epochs", "queue", "momentum"),
    [(1000, 1000, 250, 0.95), (125_000, 200, 31_250, 0.999), (10**6, 100, 65_536, 0.999)],
)
def test_the_length_the_queue_and_the_momentum_follow_the_data(count, epochs, queue, momentum):
    preset = METHODS["moco"]["base"]
    settings = for_data(preset, preset, (), count)
    assert (settings.epochs, settings.queue_size, settings.key_momentum) == (epochs, queue, momentum)


def test_a_run_records_what_followed_its_data_and_resumes_with_it(tmp_path, caplog):
    data, options = torch.rand(16, 3, 16, 16), {"device": "cpu", "quiet": True}
    init = small.build("moco").encoder
    settings = {"image_size": 16, "key_momentum": 0.5}
    pretrain("moco", data, tmp_path, preset="base", init=init, settings=settings, steps=1, **options)
    assert pretrain("moco", data, tmp_path, steps=2, resume=True, **options).steps == 2
    stored = json.loads((tmp_path / "run.json").read_text())["settings"]
    expected = {"queue_size": 4, "key_momentum": 0.5, "learning_rate": 0.000354, "epochs": 397}
    assert {name: stored[name] for name in expected} == expected
    assert "own negatives" not in caplog.text
