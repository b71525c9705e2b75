import dataclasses
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch.utils.flop_counter import FlopCounterMode

import tilefuse
from tests.methods import small
from tilefuse import reference
from tilefuse.encoders import save_encoder
from tilefuse.encoders.drop_path import DropPathBlock
from tilefuse.methods import DINOv2, settings_for
from tilefuse.methods.self_distillation import Head

both = pytest.mark.parametrize("name", ["dino", "dinov2"])

# At 64 the rows are few for the width, and the losses scale the logits in place of the prototypes.
each_width = pytest.mark.parametrize("width", [4, 64])


def logits_of(head, features):
    return head(features) @ F.normalize(head.weight).T


def assert_same_loss_and_gradients(method, loss, expected):
    parameters = [x for x in method.parameters() if x.requires_grad]
    torch.testing.assert_close(loss, expected)
    found, wanted = (
        torch.cat([x.flatten() for x in torch.autograd.grad(y, parameters)]) for y in (loss, expected)
    )
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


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
def test_frozen_prototypes_cost_no_gradient_and_change_no_other(name):
    method, flops, gradients = small.build(name, local_crops=0), [], []
    views = method.views(small.batch(), torch.Generator())
    method.settings = dataclasses.replace(method.settings, temperature_warmup=0)
    for progress in (0, 0.5):
        method.zero_grad()
        method.before_step(progress)
        with tilefuse.backend("reference"), FlopCounterMode(display=False) as counter:
            method.backward(method, views, None)
        flops.append(counter.get_total_flops())
        gradients.append([x.grad for x in method.encoder.parameters()])
    assert flops[0] < flops[1]
    torch.testing.assert_close(*gradients)


@both
def test_the_graph_key_changes_with_the_temperature_and_the_freezing_alone(name):
    method, keys = small.build(name, temperature_warmup=0.2, final_teacher_temperature=0.07), []
    for progress in (0, 0.1, 0.2, 0.25, 0.3, 0.9):  # the prototypes are frozen until 0.3
        method.before_step(progress)
        keys.append(method.graph_key())
    assert [keys.index(key) for key in keys] == [0, 1, 2, 2, 4, 4]


@both
def test_a_step_updates_buffers_in_place(name):
    method = small.build(name)
    before = list(method.buffers())
    small.losses(method, range(2))
    assert all(now is then for now, then in zip(method.buffers(), before, strict=True))


@pytest.mark.usefixtures("unforced")
@pytest.mark.parametrize("case", ["dino", "dinov2", "dinov2 with a frozen teacher"])
def test_a_step_reads_no_value_and_has_no_data_dependent_shape(case):
    """Either would raise on the meta device, whose tensors have no values."""
    method = small.build(case.split()[0], encoder="deep vit", drop_path=0.25)
    if "teacher" in case:
        method = DINOv2(method.encoder, method.settings, teacher=method.average)
    views = [x.to("meta") for x in method.views(small.batch(), torch.Generator())]
    options = {"from_views": True} if isinstance(method, DINOv2) else {}  # as `backward` passes it
    method.to("meta")(*views, **options).backward()

    assert all(x.grad.is_meta for x in method.encoder.parameters())


@pytest.mark.parametrize("count", [1, 3, 8])
@pytest.mark.parametrize("ratios", [(0.1, 0.5), (0.3, 0.3), (0.01, 1.0)])
def test_the_masked_patches_are_found_without_counting_them(count, ratios, monkeypatch):
    method = small.build("dinov2", mask_ratios=ratios, local_crops=0)
    mask, _ = method.views(small.batch(count=count), torch.Generator())
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(method._masked_indices(mask), mask.flatten().nonzero()[:, 0])


def test_dinos_centre_moves_once_a_step_by_the_mean_of_all_micro_batches():
    method = small.build("dino", encoder="vit", head_batch_norm=False, local_crops=0, center_momentum=0.8)
    start = method.criterion.center.normal_().clone()
    (crops,) = method.views(small.batch(), torch.Generator())
    mean = logits_of(method.teacher_head, method.average(crops)).mean(0)
    for part in crops.split([6, 10]):
        method(part)
    with torch.no_grad():
        method.eval()(torch.randn_like(crops))  # validation does not count
    for _ in range(2):
        method.after_step()
        torch.testing.assert_close(method.criterion.center, 0.8 * start + 0.2 * mean)


@pytest.mark.parametrize(("uniform", "rates"), [(False, [0, 0.25]), (True, [0.25, 0.25])])
def test_the_student_skips_dropped_samples_and_the_exported_encoder_is_plain_timm(uniform, rates):
    method = small.build("dinov2", encoder="deep vit", drop_path=0.25, drop_path_uniform=uniform)
    blocks = method.encoder.blocks
    for layer in ("drop_path1", "drop_path2"):
        assert [getattr(getattr(block, layer), "drop_prob", 0) for block in blocks] == rates
    assert [type(block) for block in blocks] == [DropPathBlock if rate else Block for rate in rates]
    assert {type(block) for block in method.trained_encoder().blocks} == {Block}
    assert method.encoder.state_dict().keys() == method.trained_encoder().state_dict().keys()


@both
@pytest.mark.parametrize("uniform", [False, True])
def test_the_teacher_has_no_stochastic_depth(name, uniform):
    method = small.build(name, encoder="deep vit", drop_path=0.5, drop_path_uniform=uniform)
    images = torch.randn(16, 3, 16, 16)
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


@each_width
def test_dino_loss_matches_the_papers_formula(width):
    method = small.build("dino", teacher_temperature=0.04, projection_width=width)
    for head in (method.head, method.teacher_head):
        head.weight.data.normal_()
    method.criterion.center.normal_(std=0.1)
    large, local = method.views(small.batch(), torch.Generator())
    student = logits_of(method.head, torch.cat([method.encoder(large), method.encoder(local)]))
    teacher = logits_of(method.teacher_head, method.average(large))
    targets = ((teacher - method.criterion.center.flatten()) / 0.04).softmax(1)
    terms = [
        F.cross_entropy(logits / 0.1, target)
        for i, logits in enumerate(student.split(8))
        for j, target in enumerate(targets.split(8))
        if i != j
    ]
    assert_same_loss_and_gradients(method, method(large, local), torch.stack(terms).mean())


@each_width
def test_dinov2_loss_matches_the_papers_formula(width):
    weights = {"ibot_weight": 0.7, "koleo_weight": 0.3}
    method = small.build("dinov2", local_crops=0, teacher_temperature=0.04, projection_width=width, **weights)
    for head in (*method.heads, *method.teacher_heads):
        head.weight.data.normal_()
    mask, crops = method.views(small.batch(), torch.Generator())
    hidden, vit = mask.flatten(1), method.encoder
    tokens = torch.where(mask[..., None], method.mask_token, vit.patch_embed(crops))
    student, teacher = vit.norm(vit.blocks(vit._pos_embed(tokens))), method.average.forward_features(crops)

    def cross_entropy(index, student_tokens, teacher_tokens):
        head, other = method.heads[index], method.teacher_heads[index]
        targets = reference.sinkhorn(logits_of(other, teacher_tokens), temperature=0.04)
        return F.cross_entropy(logits_of(head, student_tokens) / 0.1, targets, reduction="none")

    dino = cross_entropy(0, student[:, 0], teacher[:, 0].roll(8, 0)).mean()
    counts = hidden.sum(1, keepdim=True).expand_as(hidden)[hidden]
    ibot = (cross_entropy(1, student[:, 1:][hidden], teacher[:, 1:][hidden]) / counts).sum() / 16
    koleo = reference.koleo(student[:8, 0]) + reference.koleo(student[8:, 0])
    assert_same_loss_and_gradients(method, method(mask, crops), dino + 0.7 * ibot + 0.3 * koleo)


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


def test_a_subclass_may_mask_any_number_of_patches():
    class OnePatch(DINOv2):
        def views(self, batch, generator):
            mask, *crops = super().views(batch, generator)
            return torch.arange(mask.numel()).view(mask.shape) == 5, *crops

    plain = small.build("dinov2", local_crops=0, head_batch_norm=False)
    method = OnePatch(plain.encoder, plain.settings)
    views = method.views(small.batch(), torch.Generator())
    assert method.backward(method, views, None) == method(*views)


def test_dinov2s_step_counts_its_own_mask_and_a_callers_may_mark_any_number():
    method = small.build("dinov2")
    mask, *crops = method.views(small.batch(), torch.Generator().manual_seed(0))
    with mock.patch.object(torch.Tensor, "nonzero", side_effect=AssertionError("waits for a GPU")):
        loss = method.backward(method, (mask, *crops), None)
    assert loss == method(mask, *crops)
    assert method.backward(method, (~mask, *crops), None) == method(~mask, *crops)
