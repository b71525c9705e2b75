"""Inputs on which other libraries' modules go wrong, and inputs that are refused."""

import math

import pytest
import torch
from torch.testing import assert_close

from tests.nn.steps import results
from tests.support.accuracy import each_dtype
from tilefuse import nn, reference

pytestmark = pytest.mark.above_kernels


def test_no_state_depends_on_the_batch_size(device):
    criterion = nn.NTXentLoss()
    for batch in (4, 4, 3, 1):
        views = torch.randn(2, batch, 8, device=device, requires_grad=True).unbind()
        loss, grads = results(criterion, views)
        assert_close((loss, grads), results(reference.nt_xent, views))
    assert loss == 0
    assert not any(grad.any() for grad in grads)


@each_dtype
def test_identical_rows_at_a_low_temperature(dtype, device):
    rows = torch.randn(8, device=device).to(dtype).repeat(8, 1).requires_grad_()
    loss, grads = results(nn.NTXentLoss(temperature=0.01), (rows, rows))
    assert loss.item() == pytest.approx(math.log(15), abs=1e-4)
    assert grads[0].isfinite().all()


def test_float16_logits_of_3000(device):
    teacher, student = (torch.randn(2, 2, 64, 8, device=device).sign() * 3000).half()
    teacher[..., 0] = 3000  # a sum over the batch overflows float16
    criterion = nn.DINOLoss(8).to(device)
    expected = reference.dino_loss(student.double(), teacher.double(), criterion.center.flatten().double())
    assert_close(criterion(list(teacher), list(student)), expected.float())
    assert_close(criterion.center.flatten(), 0.1 * teacher.float().mean((0, 1)))


@pytest.mark.parametrize("p", [1, 2])
def test_koleo_on_equal_rows_and_on_one_row(p, device):
    rows = torch.randn(4, 8, device=device).half()
    rows[3] = rows[1]
    loss, (grad,) = results(nn.KoLeoLoss(p), [rows.requires_grad_()])
    assert loss.isfinite()
    assert grad.isfinite().all()
    loss, (grad,) = results(nn.KoLeoLoss(p), [rows[:1]])
    assert loss == 0
    assert not grad.any()


def smoothed():
    criterion = nn.NTXentLoss()
    criterion.cross_entropy.label_smoothing = 0.1
    return criterion


ROWS = torch.ones(3, 4)
REFUSED = {
    "no pair of different views": lambda: nn.DINOLoss(4)([ROWS], [ROWS]),
    r"student_out\[1\] must have shape \(B=3, 4\)": lambda: nn.DINOLoss(4)([ROWS], [ROWS, ROWS[:2]]),
    r"teacher_out must have shape \(V, B, 4\)": lambda: nn.DINOLoss(4)(ROWS, [ROWS, ROWS]),
    "teacher_out holds no view": lambda: nn.DINOLoss(4)([], [ROWS]),
    "center_mode must be one of 'mean'; got 'a'": lambda: nn.DINOLoss(center_mode="a"),
    "center_mode must be one of 'mean'; got 'b'": lambda: nn.IBOTPatchLoss(center_mode="b"),
    "mask must mark as many": lambda: nn.IBOTPatchLoss(4)(ROWS, ROWS, torch.ones(1, 2, 2, dtype=torch.bool)),
    "temperature must be at least": lambda: nn.NTXentLoss(temperature=0),
    "memory_bank_size must be at least 0": lambda: nn.NTXentLoss(memory_bank_size=(-1, 4)),
    "memory_bank_size must be a number of rows": lambda: nn.NTXentLoss(memory_bank_size=(1, 2, 3)),
    "out1 must have shape": lambda: nn.NTXentLoss()(ROWS, ROWS[:2]),
    "only the reduction": lambda: smoothed()(ROWS, ROWS),
    "eps must not be negative": lambda: nn.KoLeoLoss(eps=-1),
    "negative_mode must be one of": lambda: nn.InfoNCE(negative_mode="both"),
    r"negative_keys must have shape \(B=3, M": lambda: nn.InfoNCE(negative_mode="paired")(ROWS, ROWS, ROWS),
    r"negative_keys must have shape \(M": lambda: nn.InfoNCE()(ROWS, ROWS, ROWS[None]),
    "logit_scale must be positive": lambda: nn.ClipLoss()(ROWS, ROWS, torch.tensor(-1.0)),
    "world_size is 2, but torch.distributed has 1": lambda: nn.ClipLoss(world_size=2)(ROWS, ROWS, 1.0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
