"""What DINOLoss and IBOTPatchLoss add to lightly's: stacked views, and the prototype layer inside."""

import pytest
import torch
from torch.utils._pytree import tree_map

from tests.nn.steps import CASES, WIDTH, assert_near, each_case, results, state
from tests.support.accuracy import assert_same_bits
from tilefuse.nn import DINOLoss
from tilefuse.nn.stacking import stack_views

pytestmark = pytest.mark.above_kernels

# Ways to cut (8, WIDTH) into views, and whether they need no copy.
CUTS = {
    "chunks": (lambda x: x.chunk(4), True),
    "interleaved": (lambda x: x.view(2, 4, -1).unbind(1), True),
    "every other": (lambda x: x.chunk(4)[1::2], True),
    "repeated": (lambda x: [x[:2]] * 3, True),
    "reversed": (lambda x: x.chunk(4)[::-1], False),
    "uneven": (lambda x: [x[0:2], x[2:4], x[6:8]], False),
    "other strides": (lambda x: [x[0:2], x[2:6:2]], False),
    "two tensors": (lambda x: [x[0:2], (x * 2)[2:4]], False),
    "two dtypes": (lambda x: [x[0:2].half(), x[2:4]], False),
}


@pytest.mark.parametrize(("cut", "shares"), CUTS.values(), ids=CUTS)
def test_views_are_copied_only_where_they_must_be_and_each_gets_its_gradient(cut, shares):
    base = torch.randn(8, WIDTH, requires_grad=True)
    views = cut(base)
    ours, plain = stack_views("views", views, WIDTH), torch.stack(views)
    assert (ours.untyped_storage().data_ptr() == base.data_ptr()) == shares
    assert_same_bits(ours, plain)
    grad = torch.randn_like(plain)
    assert_same_bits(
        *(torch.autograd.grad(x, [*views, base], grad, retain_graph=True) for x in (ours, plain))
    )


def test_leaves_that_share_memory_get_their_own_gradients():
    views = [x.requires_grad_() for x in torch.randn(3, 2, WIDTH).unbind()]
    grad = torch.randn(3, 2, WIDTH)
    stack_views("views", views, WIDTH).backward(grad)
    assert_same_bits([x.grad for x in views], list(grad))


def test_a_change_to_shared_views_before_the_backward_pass_is_noticed():
    logits = torch.randn(4, WIDTH, requires_grad=True) * 2
    loss = stack_views("views", logits.chunk(2), WIDTH).square().sum()
    logits.detach().zero_()
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        loss.backward()


def test_lists_chunks_and_stacked_tensors_give_the_same(device):
    case = CASES["dino"]
    arguments = case.step(3, device)
    listed = case.ours().to(device)
    expected = results(listed, arguments)
    for join in (torch.stack, lambda views: torch.cat(views).chunk(len(views))):
        module = case.ours().to(device)
        assert_near(results(lambda *sides, f=module, join=join: f(*map(join, sides)), arguments), expected)
        assert_near(state(module), state(listed))


@each_case("dino", "ibot")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_from_features_is_the_call_on_the_logits(case, compiled, device):
    fused, plain = (case.ours(output_dim=20).to(device) for _ in range(2))
    weights = (
        torch.randn(20, WIDTH, device=device) / 3,
        torch.randn(20, WIDTH, device=device).requires_grad_(),
    )
    step = (
        torch.compile(fused.from_features, fullgraph=True, backend="eager")
        if compiled
        else fused.from_features
    )

    def unfused(teacher, student, teacher_weight, student_weight, *mask, **keywords):
        teacher_out = tree_map(lambda x: x @ teacher_weight.T, teacher)
        return plain(teacher_out, tree_map(lambda x: x @ student_weight.T, student), *mask, **keywords)

    for _ in range(3):
        teacher, student, *mask = case.step(4, device)
        arguments = teacher, student, *weights, *mask
        assert_near(results(step, arguments, teacher_temp=0.8), results(unfused, arguments, teacher_temp=0.8))
        assert_near(state(fused), state(plain))
    with torch.no_grad():
        fused.eval().from_features(*arguments)
    assert_near(state(fused), state(plain))


def test_with_no_patch_masked_the_loss_is_0_and_the_centre_stays(device):
    case = CASES["ibot"]
    module = case.ours().to(device)
    module(*case.step(3, device))
    before = state(module)
    nothing, weight = torch.zeros(0, WIDTH, device=device), torch.eye(WIDTH, device=device)
    mask = torch.zeros(2, 3, 3, dtype=torch.bool, device=device)
    assert module(nothing, nothing, mask) == 0
    assert module.from_features(nothing, nothing, weight, weight, mask) == 0
    assert_same_bits(state(module), before)


def test_no_gradient_reaches_the_teacher(device):
    teacher, student = (torch.randn(2, 3, WIDTH, device=device, requires_grad=True) for _ in range(2))
    module = CASES["dino"].ours().to(device)
    module(list(teacher), list(student)).backward()
    assert teacher.grad is None or not teacher.grad.any()
    assert not module.center.requires_grad


def test_the_dino_authors_centre_loads():
    module, center = CASES["dino"].ours(), torch.randn(1, WIDTH)
    module.load_state_dict({"center": center})
    assert_same_bits(module.center, center[None])


def test_the_centre_takes_the_logits_of_one_view():
    criterion, logits = DINOLoss(6, center_momentum=0.75), torch.randn(4, 6)
    criterion.update_center(logits)
    torch.testing.assert_close(criterion.center.flatten(), 0.25 * logits.mean(0))
