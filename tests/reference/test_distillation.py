import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tilefuse import reference

TEMPERATURES = {"student_temperature": 0.25, "teacher_temperature": 0.125}


def assert_same_loss(ours, theirs, *leaves):
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, leaves), torch.autograd.grad(theirs, leaves))


def cross_entropy(student, teacher, center):
    return F.cross_entropy(student / 0.25, ((teacher - center) / 0.125).softmax(-1))


def over_pairs(student, teacher, center):
    pairs = itertools.product(enumerate(student), enumerate(teacher))
    return torch.stack([cross_entropy(s, t, center) for (v, s), (g, t) in pairs if v != g]).mean()


@pytest.mark.parametrize(("views", "teacher_views"), [(10, 2), (2, 1), (1, 2), (2, 4)])
def test_dino_is_the_mean_over_pairs_of_different_views(views, teacher_views):
    student = torch.randn(views, 3, 7, requires_grad=True)
    logits = student, torch.randn(teacher_views, 3, 7), torch.randn(7)
    assert_same_loss(reference.dino_loss(*logits, **TEMPERATURES), over_pairs(*logits), student)


def test_dino_equals_lightlys(lightly):
    student, teacher = torch.randn(5, 3, 7, requires_grad=True), torch.randn(2, 3, 7)
    theirs = lightly.DINOLoss(7)
    ours = reference.dino_loss(student, teacher, theirs.center.normal_().flatten().clone())
    assert_same_loss(ours, theirs(list(teacher), list(student)), student)


def test_ibot_without_a_mask_is_the_mean_over_patches():
    student = torch.randn(5, 7, requires_grad=True)
    logits = student, torch.randn(5, 7), torch.randn(7)
    assert_same_loss(reference.ibot_loss(*logits, **TEMPERATURES), cross_entropy(*logits), student)


def test_ibot_equals_lightlys(lightly):
    mask = torch.rand(5, 3, 3) < torch.tensor([0, 0.3, 0, 0.9, 0])[:, None, None]
    student, teacher = torch.randn(2, int(mask.sum()), 7)
    theirs = lightly.IBOTPatchLoss(7)
    center = theirs.center.value.normal_().flatten().clone()
    ours = reference.ibot_loss(student.requires_grad_(), teacher, center, mask)
    assert_same_loss(ours, theirs(teacher, student, mask), student)


@pytest.mark.parametrize(
    ("op", "formula", "shapes"),
    [
        (reference.dino_head_loss, over_pairs, [(3, 4, 5), (2, 4, 6)]),
        (reference.ibot_head_loss, cross_entropy, [(4, 5), (4, 6)]),
    ],
    ids=["dino", "ibot"],
)
def test_a_head_is_a_linear_layer_before_the_loss(op, formula, shapes):
    student, teacher = (torch.randn(shape) for shape in shapes)
    weight, teacher_weight, center = torch.randn(7, 5), torch.randn(7, 6), torch.randn(7)
    leaves = student.requires_grad_(), weight.requires_grad_()
    loss, mean = op(student, teacher, weight, teacher_weight, center, **TEMPERATURES)
    assert_same_loss(loss, formula(F.linear(*leaves), F.linear(teacher, teacher_weight), center), *leaves)
    assert_close(mean, teacher_weight @ teacher.view(-1, 6).mean(0))


def test_koleo_is_minus_the_logarithm_of_the_least_distance():
    x = torch.randn(9, 4, requires_grad=True)
    rows = [row / row.norm() for row in x]
    nearest = [min(torch.dist(row, other) for other in rows if other is not row) for row in rows]
    assert_same_loss(reference.koleo(x, eps=1e-15), -torch.stack(nearest).log().mean(), x)


@pytest.mark.parametrize("eps", [1e-8, 0.01])
def test_koleo_equals_lightlys(lightly, eps):
    x = torch.randn(9, 4, requires_grad=True)
    assert_same_loss(reference.koleo(x, eps=eps), lightly.KoLeoLoss(eps=eps)(x), x)


@pytest.mark.parametrize("iterations", [1, 3, 8])
def test_sinkhorn_and_its_center_equal_lightlys(lightly, iterations):
    logits = torch.randn(9, 5) / 4
    theirs = lightly.swav_loss.sinkhorn(logits, iterations)
    assert_close(reference.sinkhorn(logits, iterations=iterations), theirs)
    center = reference.sinkhorn_center(logits, iterations=iterations)
    assert_close(((logits - center) / 0.05).softmax(1), theirs)


def test_an_average_nears_a_fixed_parameter_geometrically():
    start, parameter = torch.randn(2, 5)
    averages = [start.clone(), torch.tensor(0)]
    for _ in range(7):
        reference.ema_update_(averages, [parameter, torch.tensor(12)], 0.9)
    assert_close(averages, [parameter + 0.9**7 * (start - parameter), torch.tensor(12)])
