import contextlib

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.support.sources import small_resnet, transformers_folder
from tests.support.tints import tints, write_folder
from tests.training.toy import log_of, outcome, stop_in_step
from tilefuse.methods import Distillation, settings_for
from tilefuse.training import pretrain, targets

PIXELS, LABELS = tints(6, seed=0, classes=4)


class MeanColor(nn.Module):
    images = 0

    def forward(self, images):
        MeanColor.images += len(images)
        return images.mean((2, 3))


def distill(data, out, steps=6, settings=(), **options):
    torch.manual_seed(0)
    defaults = {"teacher": MeanColor(), "teacher_size": 8, "image_size": 16, "batch_size": 8, "color": 0}
    settings = defaults | {"encoder_lr_scale": 1, "learning_rate": 0.03} | dict(settings)
    options = {"device": "cpu", "precision": "fp32", "quiet": True} | options
    MeanColor.images = 0
    return pretrain("distill", data, out, init=small_resnet(), steps=steps, settings=settings, **options)


@pytest.mark.parametrize(("precompute", "images"), [(True, 24), (False, 30 * 8)])
def test_the_student_learns_and_the_teacher_sees_each_image_once_or_each_view(
    precompute, images, out, capsys
):
    summary = distill(PIXELS, out, 30, {"precompute": precompute}, quiet=False)
    assert summary.loss < 0.3 * log_of(out)[0]["loss"]
    assert MeanColor.images == 2 + images  # two find its width
    assert ("The teacher's features: 24 of 24 images" in capsys.readouterr().out) == precompute


def test_an_unreadable_images_replacement_gets_its_own_target(out, tmp_path, monkeypatch):
    write_folder(tmp_path / "photos", PIXELS, LABELS)
    for file in sorted((tmp_path / "photos").rglob("*.png"))[::3]:
        file.write_bytes(b"torn")
    batches, views = [], Distillation.views
    monkeypatch.setattr(Distillation, "views", lambda *args: batches.append(args[1]) or views(*args))
    distill(tmp_path / "photos", out)
    pixels, _, found = map(torch.cat, zip(*batches, strict=True))
    center = torch.from_numpy(PIXELS)[torch.arange(24) % 3 > 0].float().mean((0, 1, 2))
    colors = 255 * found * torch.tensor([0.229, 0.224, 0.225]) + center
    torch.testing.assert_close(colors, pixels.float().mean((2, 3)), rtol=0, atol=0.01)


def test_micro_batches_of_one_image_learn_from_stored_features_and_are_refused_otherwise(out):
    with pytest.raises(ValueError, match="micro_batch must be at least 4"):
        distill(PIXELS, out, 1, {"precompute": False}, micro_batch=1)
    distill(PIXELS, out, 1, micro_batch=1)
    assert log_of(out)[0]["gradient_norm"] > 0.01
    assert "micro_batch = 1" in (out / "config.toml").read_text()


@pytest.mark.parametrize("damaged", [False, True])
def test_a_resumed_run_reads_the_stored_features_or_else_computes_them_again(
    damaged, out, tmp_path, monkeypatch
):
    distill(PIXELS, tmp_path / "whole")
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        stop_in_step(patch, 2)
        distill(PIXELS, out)
    if damaged:
        (out / "targets.safetensors").write_text("torn")
    distill(PIXELS, out, resume=True)
    assert MeanColor.images == 2 + 24 * damaged
    assert outcome(out) == outcome(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["dinov2", "convnext"])
def test_a_transformers_model_teaches_a_convnet_and_dinov2(kind, out, tmp_path):
    transformers_folder(teacher := tmp_path / "teacher", kind)
    distill(PIXELS, out, 1, {"teacher": teacher})
    assert load_file(out / "targets.safetensors")["targets"].shape == (24, 16 if kind == "dinov2" else 8)
    method = settings_for("dinov2", teacher=teacher).build()
    assert method(*method.views((torch.from_numpy(PIXELS).movedim(-1, 1),), torch.Generator())).isfinite()


def test_mixup_blends_a_view_and_its_target_by_one_weight():
    method = Distillation(nn.Flatten(), 3, MeanColor(), lambda x, *_: x, teacher_size=1, mixup=0.5)
    colors = torch.eye(3)
    views, targets = method.views((colors[..., None, None], None, colors), torch.Generator())
    torch.testing.assert_close(views.flatten(1), targets)
    assert 0.5 <= targets.diag().min() <= targets.diag().max() < 1


def test_components_keeps_the_targets_leading_directions():
    method = Distillation(nn.Flatten(), 3, MeanColor(), None, teacher_size=1, precompute=True, components=1)
    spread = torch.tensor([[2.0, 0, 0], [-2, 0, 0], [0, 1, 0], [0, -1, 0]])
    torch.testing.assert_close(method.prepare_targets(spread + 5), spread * torch.tensor([1, 0, 0]))


def test_too_many_features_are_refused_after_one_batch(out, monkeypatch):
    monkeypatch.setattr(targets, "MAX_VALUES", 10)
    with pytest.raises(ValueError, match="precompute=false"):
        distill(PIXELS, out)
    assert not out.exists()
