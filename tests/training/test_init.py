"""Runs that start from trained weights."""

import contextlib
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from tests.methods import small
from tests.support.sources import small_resnet, transformers_folder
from tests.support.tints import tints
from tests.training.toy import log_of, outcome, stop_in_step
from tilefuse.data import open_data
from tilefuse.encoders import create_encoder, load_encoder, save_encoder
from tilefuse.evaluation import evaluate, features
from tilefuse.methods import settings_for
from tilefuse.training import Callback, Recipe, Trainer, pretrain
from tilefuse.views import center_view

PIXELS, LABELS = map(torch.from_numpy, tints(6, seed=0, classes=4))
DATA = TensorDataset(PIXELS, LABELS)
QUIET = {"device": "cpu", "precision": "fp32", "quiet": True, "workers": 0}


def train(method, out, init, settings=(), **options):
    sizes = {key: x for key, x in small.OPTIONS[method].items() if key not in ("encoder", "local_size")}
    settings = sizes | small.offline(method) | {"image_size": 16, "batch_size": 8} | dict(settings)
    return pretrain(method, DATA, out, init=init, settings=settings, **{"steps": 3} | QUIET | options)


@pytest.mark.parametrize("method", ["simclr", "moco", "mae", "dino", "dinov2", "distill"])
def test_each_method_starts_from_a_transformers_model_with_its_normalisation(method, out, tmp_path):
    transformers_folder(tmp_path / "source")
    train(method, out, tmp_path / "source")
    images = open_data(PIXELS).train
    source, start, end = (
        features(load_encoder(x), images)[0] for x in (tmp_path / "source", out / "start", out)
    )
    torch.testing.assert_close(start, source, rtol=1e-3, atol=1e-3)
    assert not torch.equal(end, start)
    assert torch.cosine_similarity(end, start).min() > 0.99


@pytest.mark.parametrize("method", ["simclr", "moco", "mae", "dino", "distill"])
def test_the_views_are_normalised_as_the_source_expects(method, tmp_path):
    transformers_folder(tmp_path)
    plain = {"color": 0} if method != "mae" else {}
    built = settings_for(method, init=tmp_path, image_size=16, **plain, **small.offline(method)).build()
    views = built.views((torch.full((8, 3, 16, 16), 255, dtype=torch.uint8),), torch.Generator())
    torch.testing.assert_close(views[0], torch.ones_like(views[0]), rtol=0, atol=1e-3)


def test_mae_encodes_as_its_source_does_when_nothing_is_hidden():
    source = create_encoder("vit_32px", 16, depth=1)
    method, images = settings_for("mae", init=source, image_size=16).build(), torch.randn(2, 3, 16, 16)
    tokens = method.encode(images, torch.arange(16).repeat(2, 1))
    torch.testing.assert_close(tokens, source.forward_features(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "lars"])
def test_the_head_trains_first_and_the_rates_fall_towards_the_input(out, optimizer):
    source, moved, rates = small_resnet(), [], {}

    class Watch(Callback):
        def on_step_end(self, trainer):
            moved.append(not all(map(torch.equal, trainer.method.encoder.parameters(), source.parameters())))
            by_parameter = {
                x: group["lr"] for group in trainer.optimizer.param_groups for x in group["params"]
            }
            rates.update({name: by_parameter[x] for name, x in trainer.method.named_parameters()})

    settings = {"freeze_encoder": 0.5, "encoder_lr_scale": 0.1, "layer_decay": 0.5, "optimizer": optimizer}
    train("simclr", out, source, settings, steps=4, callbacks=[Watch()])
    assert moved == [False, False, True, True]
    names = "encoder.conv1.0.weight", "encoder.layer1.0.bn1.bias", "encoder.layer2.0.conv1.weight"
    assert [rates[name] / rates["head.0.weight"] for name in names] == pytest.approx([0.025, 0.05, 0.1])


def test_the_encoders_rate_warms_up_after_the_freeze():
    recipe = Recipe(10, 1.0, warmup=0.2, freeze_encoder=0.3)
    assert [recipe.encoder_factor(step) for step in range(6)] == pytest.approx([0, 0, 0, 0.5, 1, 1])


def test_a_method_with_no_head_is_never_frozen(out):
    train("simclr", out, small_resnet(), {"head": "none", "freeze_encoder": 1})
    assert log_of(out)[0]["gradient_norm"] > 0


@pytest.mark.parametrize("frozen", [True, False])
def test_the_export_has_the_sources_statistics_or_else_those_of_plain_images(frozen, out):
    train("simclr", out, source := small_resnet(), {} if frozen else {"freeze_batch_norm": False})
    encoder = load_encoder(out)
    plain = encoder.conv1[0](center_view(PIXELS.movedim(-1, 1), None, 16)).mean((0, 2, 3))
    expected = source.conv1[1].running_mean if frozen else plain
    torch.testing.assert_close(encoder.conv1[1].running_mean, expected, rtol=0, atol=0.02)
    in_training = load_file(out / "checkpoint.safetensors")["method/encoder.conv1.1.running_mean"]
    assert torch.allclose(in_training, expected, atol=0.02) == frozen


def test_it_resumes_to_the_same_bits_once_its_source_is_gone_and_is_scored_beside_its_start(
    out, tmp_path, monkeypatch
):
    save_encoder(small_resnet(), source := tmp_path / "source")
    expected = evaluate(source, DATA, untrained=False)["top1"]
    train("simclr", tmp_path / "whole", source, steps=4)
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        stop_in_step(patch, 2)
        train("simclr", out, source, steps=4)
    shutil.rmtree(source)
    pretrain("simclr", DATA, out, resume=True, **QUIET)
    assert outcome(out) == outcome(tmp_path / "whole")
    result = evaluate(out, DATA, curve=tmp_path / "curve.png")
    assert (result["start"]["top1"], result["untrained"]) == (expected, None)


def test_a_plain_module_is_copied_and_exported_as_its_state_dict(out):
    source = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    before = source[0].weight.clone()
    train("simclr", out, source)
    assert torch.equal(source[0].weight, before)
    assert 0 < (load_file(out / "encoder/model.safetensors")["0.weight"] - before).abs().max() < 0.01


@pytest.mark.parametrize("method", ["rotation", "colorization"])
def test_a_pretext_task_goes_on_from_a_run_of_its_own(method, out, tmp_path):
    save_encoder(small.build(method).trained_encoder(), tmp_path / "source")
    train(method, out, tmp_path / "source")
    torch.testing.assert_close(
        *(load_file(x / "model.safetensors") for x in (out / "start", tmp_path / "source"))
    )


def test_sizes_that_are_not_given_are_whole_patches(tmp_path):
    transformers_folder(tmp_path, patch_size=7, image_size=28)
    settings = settings_for("dino", init=tmp_path)
    assert (settings.image_size, settings.local_size) == (35, 14)
    assert settings_for("dino", init=tmp_path, layer_decay=1).layer_decay == 1


@pytest.mark.parametrize("name", ["test_convnext", "mobilenetv3_small_050", "test_efficientnet"])
@pytest.mark.parametrize("method", ["simclr", "dino"])
def test_other_timm_backbones_train(name, method):
    built = small.build(
        method, encoder=name, image_size=32, **({"local_size": 32} if method == "dino" else {})
    )
    assert torch.tensor(small.losses(built, range(1))).isfinite().all()


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("simclr", {"encoder": "resnet50"}, "init is a resnet10t, so the encoder cannot be resnet50"),
        ("mae", {}, "mae needs a ViT"),
        ("dinov2", {}, "dinov2 needs a ViT"),
        ("colorization", {}, "init must be a run of the same method"),
    ],
)
def test_an_init_that_does_not_suit_is_refused(method, settings, message, out):
    with pytest.raises(ValueError, match=message):
        train(method, out, small_resnet(), settings)
    assert not out.exists()


def test_a_method_that_is_built_takes_no_init(out):
    with pytest.raises(ValueError, match="has its weights already"):
        Trainer(small.build("simclr"), init=small_resnet(), **QUIET).fit(DATA, out)
