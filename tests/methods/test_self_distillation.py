import math

import pytest
import torch
import torch.nn.functional as F

from tests.methods import small
from tilefuse import reference
from tilefuse.encoders import save_encoder
from tilefuse.methods import settings_for
from tilefuse.methods.self_distillation import Head

both = pytest.mark.parametrize("name", ["dino", "dinov2"])


@pytest.mark.parametrize("preset", ["tiny", "paper"])
def test_dino_has_eight_local_crops(preset):
    method = small.build("dino", local_crops=settings_for("dino", preset).local_crops)
    large, local = method.views(small.batch(), torch.Generator())
    assert (large.shape, local.shape) == ((2 * 8, 3, 16, 16), (8 * 8, 3, 8, 8))


def test_the_teachers_temperature_and_momentum_follow_their_schedules():
    teacher = {"teacher_temperature": 0.04, "final_teacher_temperature": 0.08, "temperature_warmup": 0.5}
    method = small.build("dino", teacher_momentum=0.9, final_teacher_momentum=1, **teacher)
    for progress, temperature, momentum in [(0, 0.04, 0.9), (1 / 3, 0.2 / 3, 0.925), (1, 0.08, 1)]:
        method.before_step(progress)
        assert (method.teacher_temperature, method.teacher_momentum) == pytest.approx((temperature, momentum))


@both
def test_the_prototypes_are_frozen_at_first(name):
    method = small.build(name, local_crops=0)
    weights = [x.weight for x in method.modules() if isinstance(x, Head) and x.weight.requires_grad]
    first = [x.clone() for x in weights]
    small.losses(method, [0, 1])
    assert all(map(torch.equal, weights, first))
    small.losses(method, [2])
    assert not any(map(torch.equal, weights, first))


@both
def test_the_teacher_has_no_stochastic_depth(name):
    method, images = small.build(name, encoder="deep vit", drop_path=0.5), torch.randn(16, 3, 16, 16)
    assert torch.equal(method.average(images), method.average(images))
    assert not torch.equal(method.encoder(images), method.encoder(images))


@pytest.mark.parametrize(
    ("projections", "progress", "entropies", "message"),
    [
        (torch.eye(24), 0.5, (0, math.log(24)), None),
        (torch.eye(24)[[0] * 9], 0.5, (0, 0), "the same few prototypes"),
        (torch.ones(9, 24), 0.5, (math.log(24),) * 2, "over all prototypes"),
        (torch.ones(9, 24), 0.0, (math.log(24),) * 2, None),
    ],
    ids=["healthy", "one prototype", "uniform", "uniform at the start"],
)
def test_the_entropies_tell_the_two_collapses_apart(projections, progress, entropies, message):
    method = small.build("dino", teacher_temperature=0.04, final_teacher_temperature=0.04)
    assert (method.metrics(), method.warning()) == ({}, None)
    method.before_step(progress)
    method.watch(projections, torch.eye(24), torch.zeros(24))
    metrics = method.metrics()
    assert (metrics["teacher_entropy"], metrics["batch_entropy"]) == pytest.approx(entropies, abs=1e-5)
    assert method.warning() is None if message is None else message in method.warning()


def test_local_crops_far_smaller_than_image_size_get_a_warning():
    assert "raise local_size" in small.build("dino", image_size=32).warning()
    assert small.build("dino", image_size=32, local_crops=0).warning() is None


def test_dino_loss_matches_the_papers_formula():
    method = small.build("dino", teacher_temperature=0.04)
    method.criterion.center.normal_(std=0.1)
    large, local = method.views(small.batch(), torch.Generator())
    student = (
        method.head(torch.cat([method.encoder(large), method.encoder(local)])) @ method.head.prototypes().T
    )
    teacher = method.teacher_head(method.average(large)) @ method.teacher_head.prototypes().T
    targets = ((teacher - method.criterion.center.flatten()) / 0.04).softmax(1)
    terms = [
        F.cross_entropy(logits / 0.1, target)
        for i, logits in enumerate(student.split(8))
        for j, target in enumerate(targets.split(8))
        if i != j
    ]
    torch.testing.assert_close(method(large, local), torch.stack(terms).mean())


def test_dinov2_loss_matches_the_papers_formula():
    method = small.build("dinov2", local_crops=0, teacher_temperature=0.04, ibot_weight=0.7, koleo_weight=0.3)
    mask, crops = method.views(small.batch(), torch.Generator())
    hidden, vit = mask.flatten(1), method.encoder
    tokens = torch.where(mask[..., None], method.mask_token, vit.patch_embed(crops))
    student, teacher = vit.norm(vit.blocks(vit._pos_embed(tokens))), method.average.forward_features(crops)

    def cross_entropy(index, student_tokens, teacher_tokens):
        head, other = method.heads[index], method.teacher_heads[index]
        targets = reference.sinkhorn(other(teacher_tokens) @ other.prototypes().T, temperature=0.04)
        return F.cross_entropy(head(student_tokens) @ head.prototypes().T / 0.1, targets, reduction="none")

    dino = cross_entropy(0, student[:, 0], teacher[:, 0].roll(8, 0)).mean()
    counts = hidden.sum(1, keepdim=True).expand_as(hidden)[hidden]
    ibot = (cross_entropy(1, student[:, 1:][hidden], teacher[:, 1:][hidden]) / counts).sum() / 16
    koleo = reference.koleo(student[:8, 0]) + reference.koleo(student[8:, 0])
    torch.testing.assert_close(method(mask, crops), dino + 0.7 * ibot + 0.3 * koleo)


def test_half_of_the_crops_are_masked_at_ratios_across_the_range():
    mask, *_ = small.build("dinov2", mask_ratios=(0.125, 0.5)).views(small.batch(count=4), torch.Generator())
    assert sorted(mask.sum((1, 2)).tolist()) == [0, 0, 0, 0, 2, 4, 6, 8]


@pytest.mark.parametrize("kind", ["resnet", "hybrid"])
def test_distilling_from_another_architecture_trains_only_the_student(kind, tmp_path):
    teacher = small.build("simclr", seed=5, encoder=kind, image_size=24).encoder
    save_encoder(teacher, tmp_path / "run" / "encoder")
    method = small.build("dinov2", teacher=str(tmp_path / "run"))
    heads, start = (
        [x.clone() for x in part.state_dict().values()] for part in (method.teacher_heads, method.average)
    )
    small.losses(method, range(3))
    assert small.gradients(method)  # raises if a parameter has no gradient
    torch.testing.assert_close(
        method.frozen_teacher.encoder.state_dict(), teacher.state_dict(), rtol=0, atol=0
    )
    assert all(map(torch.equal, method.teacher_heads.state_dict().values(), heads))
    assert not all(map(torch.equal, method.trained_encoder().state_dict().values(), start))
    assert method.metrics()["batch_entropy"] > method.metrics()["teacher_entropy"] + 0.1
