"""Properties of every method that `tilefuse train` offers."""

import dataclasses
import json
from pathlib import Path
from typing import Literal, Optional

import numpy as np
import pytest
import safetensors.torch
import torch

import tilefuse
from tests.methods import small
from tilefuse.encoders import untrained_twin
from tilefuse.methods import METHODS, Settings, settings_for

every_method = pytest.mark.parametrize("name", METHODS)


@every_method
@pytest.mark.above_kernels
def test_the_loss_curve_matches_the_reference_backend(name, device):
    fused = small.losses(small.build(name), range(5), device)
    with tilefuse.backend("reference"):
        expected = small.losses(small.build(name), range(5), device)
    assert fused == pytest.approx(expected, rel=1e-4)


@every_method
def test_resuming_from_the_state_dict_is_exact(name):
    uninterrupted, resumed = small.build(name), small.build(name, seed=1)
    small.losses(uninterrupted, range(2))
    saved = safetensors.torch.save({key: x.contiguous() for key, x in uninterrupted.state_dict().items()})
    resumed.load_state_dict(safetensors.torch.load(saved))
    assert small.losses(resumed, range(2, 4)) == small.losses(uninterrupted, range(2, 4))
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


@every_method
def test_autocast_gives_nearly_the_loss_of_float32(name):
    rounded = small.losses(small.build(name), range(2), autocast=lambda: torch.autocast("cpu"))
    exact = small.losses(small.build(name), range(2))
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.05)


@every_method
def test_the_exported_encoder_starts_as_its_untrained_twin_and_then_trains(name):
    method = small.build(name, seed=3)
    twin = untrained_twin(method.trained_encoder(), 3)
    torch.testing.assert_close(method.trained_encoder().state_dict(), twin.state_dict(), rtol=0, atol=0)
    small.losses(method, range(2))
    assert not all(map(torch.equal, method.trained_encoder().parameters(), twin.parameters()))


@pytest.mark.parametrize(("name", "preset"), [(name, x) for name in METHODS for x in METHODS[name]])
def test_a_preset_builds_and_round_trips_through_json(name, preset):
    settings = settings_for(name, preset)
    assert settings_for(name, preset, **json.loads(json.dumps(dataclasses.asdict(settings)))) == settings
    settings = dataclasses.replace(settings, **small.offline(name))
    with torch.device("cpu" if preset == "tiny" else "meta"):
        encoder = settings.build().trained_encoder()
    assert encoder.pretrained_cfg["input_size"] == (3, settings.image_size, settings.image_size)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("byol", {}, "no method 'byol'; the methods are simclr, moco"),
        ("simclr", {"tempreature": 1}, "no setting 'tempreature'.*temperature"),
        ("simclr", {"preset": "paper"}, "no setting 'preset'"),
        ("simclr", {"batch_size": 2.5}, "batch_size must be a whole number"),
        ("simclr", {"batch_size": True}, "batch_size must be a whole number"),
        ("simclr", {"learning_rate": float("nan")}, "learning_rate must be a finite number"),
        ("simclr", {"learning_rate": None}, "learning_rate must be a finite number"),
        ("simclr", {"betas": (0.9,)}, "betas must be two numbers"),
        ("simclr", {"optimizer": "adam"}, "optimizer must be one of"),
        ("simclr", {"head": "deep"}, "head must be one of"),
        ("simclr", {"chunk_size": 1}, "chunk_size must be at least 2"),
        ("simclr", {"crop_scale": (1, 0.2)}, "crop_scale must be"),
        ("simclr", {"color": 3}, "color must be from 0 to 2"),
        ("simclr", {"encoder": "resnet5O"}, "no encoder 'resnet5O'; did you mean .*resnet50"),
        ("moco", {"batch_size": 6, "batch_norm_groups": 4}, "batch_size must be at least 8"),
        ("moco", {"batch_norm_groups": 1}, "batch_norm_groups must be at least 2"),
        ("mae", {"encoder": "resnet18"}, "mae needs a ViT"),
        ("mae", {"encoder": "vit_conv_32px"}, "mae needs a ViT that embeds each patch alone"),
        ("mae", {"image_size": 30}, "image_size is 30.*divisible"),
        ("mae", {"mask_ratio": 0.999}, "mask_ratio must hide some .* and keep some"),
        ("mae", {"mask_ratio": 0}, "mask_ratio must hide some"),
        ("mae", {"decoder_width": 30}, "decoder_width must divide by 4"),
        ("dino", {"encoder": "vit_32px", "local_size": 14}, "local_size is 14.*divisible"),
        ("dino", {"image_size": 12, "local_size": 16}, "local_size must be at most image_size, 12"),
        ("dino", {"encoder": "resnet18.a1_in1k"}, "give it as --init, or to start afresh use resnet18$"),
        ("dinov2", {"image_size": 28}, "28 pixels: its patches must divide"),
        ("dinov2", {"encoder": "resnet18"}, "needs a ViT"),
        ("dinov2", {"teacher": "no/such/run"}, "no/such/run is neither a folder nor"),
    ],
)
def test_an_invalid_setting_raises(name, options, message):
    with pytest.raises(ValueError, match=message):
        settings_for(name, "tiny", **options).build()


def test_paths_and_numpy_numbers_are_converted_to_json_types():
    settings = settings_for("dinov2", teacher=Path("run"), batch_size=np.int64(8), color=np.float32(0.5))
    assert json.dumps([settings.teacher, settings.batch_size, settings.color]) == '["run", 8, 0.5]'


def test_a_users_settings_may_be_annotated_in_any_way():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Custom(Settings):
        temperature: "float" = 1  # as under `from __future__ import annotations`
        limit: Optional[float] = 2  # noqa: UP045
        widths: tuple[int, ...] = (8, 8, 4)
        side: Literal["left", "right"] = "left"

    custom = Custom(encoder="resnet18", batch_size=2, epochs=1, learning_rate=1, weight_decay=0, warmup=0)
    assert (
        repr((custom.temperature, custom.limit, custom.widths, custom.side))
        == "(1.0, 2.0, (8, 8, 4), 'left')"
    )
    with pytest.raises(ValueError, match="temperature must be a finite number"):
        dataclasses.replace(custom, temperature="hot")


def test_an_unknown_preset_raises():
    with pytest.raises(ValueError, match="no preset 'huge'; its presets are tiny, base, paper"):
        settings_for("mae", "huge")
