"""What it shares with `ibot_loss` is tested with that."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.accuracy import assert_accurate, dtypes, each_shape, with_dtypes
from tilefuse.check import ibot_head_loss_call


@each_shape(  # patches, prototypes, width, teacher width
    small=[(1, 3, 2, 1), (17, 97, 3, 17)],
    big=[(97, 2100, 64, 33), (530, 130, 17, 130)],
)
def test_sizes(device, shape, dtype):
    assert_accurate(ibot_head_loss_call(*shape).to(device, dtype))


def test_the_teacher_has_a_dtype_of_its_own(device):
    call = ibot_head_loss_call(3).to(device)
    assert_accurate(with_dtypes(call, teacher=torch.float16, teacher_weight=torch.float16))


@given(st.integers(1, 30), st.integers(2, 110), st.integers(1, 40), st.integers(1, 40), dtypes)
def test_any_call(device, patches, prototypes, width, teacher_width, dtype):
    torch.manual_seed(0)
    assert_accurate(ibot_head_loss_call(patches, prototypes, width, teacher_width).to(device, dtype))
