"""What it shares with `dino_loss` is tested with that."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse
from tests.support.accuracy import assert_accurate, dtypes, each_shape, label, with_dtypes
from tilefuse.check import dino_head_loss_call


@each_shape(  # batch, prototypes, views, teacher views, width, teacher width
    small=[(1, 3, 2, 1, 1, 2), (3, 17, 2, 2, 130, 3), (17, 130, 2, 2, 3, 17)],
    big=[
        (13, 2100, 10, 2, 64, 64),
        (3, 1024, 3, 2, 256, 256),
        (2, 1025, 2, 2, 17, 300),
        (131, 97, 3, 2, 33, 16),
        (270, 300, 2, 1, 8, 8),
        (2, 9001, 3, 5, 5, 5),
        (2, 130, 3, 2, 1100, 7),
    ],
)
def test_sizes(device, shape, dtype):
    assert_accurate(dino_head_loss_call(*shape).to(device, dtype))


@pytest.mark.parametrize(
    "sides", [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)], ids=label
)
def test_the_teacher_has_a_dtype_of_its_own(device, sides):
    call = dino_head_loss_call(2).to(device, sides[0])
    assert_accurate(with_dtypes(call, teacher=sides[1], teacher_weight=sides[1]))


@pytest.mark.parametrize("offset", [-9.0, 9.0])
def test_logits_far_from_zero(device, offset):
    """Once sharpened they are near 1000: a padded prototype's 0 would win, or exp would overflow."""
    call = dino_head_loss_call(2)
    for side in ("student", "teacher"):
        call.arguments[side][..., 0] = offset
        call.arguments[f"{side}_weight"][:, 0] = 10
    assert_accurate(call.to(device))


def test_it_is_the_loss_of_the_logits_and_their_mean(device):
    call = dino_head_loss_call(2).to(device)
    options = dict(call.arguments)
    student, teacher = (
        options.pop(side) @ options.pop(f"{side}_weight").T for side in ("student", "teacher")
    )
    loss, mean = call.tracked()()
    torch.testing.assert_close(
        (loss, mean), (tilefuse.dino_loss(student, teacher, **options), teacher.mean((0, 1)))
    )
    assert (loss.requires_grad, mean.requires_grad) == (True, False)


@given(
    st.integers(1, 9), st.integers(2, 110), st.integers(2, 4), st.integers(1, 3), st.integers(1, 40), dtypes
)
def test_any_call(device, batch, prototypes, views, teacher_views, width, dtype):
    torch.manual_seed(0)
    call = dino_head_loss_call(batch, prototypes, views, teacher_views, width, teacher_width=41 - width)
    assert_accurate(call.to(device, dtype))
