import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.accuracy import assert_accurate, assert_same_bits, dtypes, each_dtype, each_shape, label
from tests.support.calls import reference_of, saved_bytes
from tilefuse.check import dino_head_loss_call, dino_loss_call, sample

both_forms = pytest.mark.parametrize("make", [dino_loss_call, dino_head_loss_call], ids=["logits", "head"])


@each_shape(  # batch, prototypes, views, teacher views
    small=[(1, 3, 2, 1), (3, 17, 2, 2), (2, 1030, 3, 2)],
    big=[(5, 4099, 10, 2), (2, 65536, 4, 2), (70, 15, 3, 2), (3, 1024, 2, 2), (3, 2049, 19, 17)],
)
def test_sizes(device, shape, dtype):
    assert_accurate(dino_loss_call(*shape).to(device, dtype))


@pytest.mark.only_on("native")
@each_dtype
@pytest.mark.parametrize("shape", [(8, 2), (9, 47), (17, 96), (33, 192), (16, 193)], ids=label)
def test_short_rows_of_many_samples(device, shape, dtype):
    """The kernel then gives each sample one SIMD lane."""
    assert_accurate(dino_loss_call(*shape).to(device, dtype))


@both_forms
@pytest.mark.parametrize("views", [(1, 2), (2, 1), (2, 3), (5, 1)], ids=label)
def test_any_number_of_views_on_each_side(device, make, views):
    assert_accurate(make(2, 19, *views).to(device))


@both_forms
def test_a_view_with_no_pair_is_not_read(device, make):
    """With one teacher's view, the student's first is the same crop."""
    call = make(2, 19, views=2, teacher_views=1).to(device)
    expected = call.results()
    call.arguments["student"][0] = torch.nan
    actual = call.results()
    assert not actual["gradient of student"][0].any()
    for name in ("output 0", "gradient of student"):
        assert_same_bits(actual[name], expected[name])


@both_forms
@pytest.mark.parametrize("temperature", [0.04, 0.001])
def test_sharp_teachers(device, make, temperature):
    assert_accurate(make(2, teacher_temperature=temperature).to(device))


def test_float16_logits_of_3000(device):
    call = dino_loss_call(3, teacher_temperature=0.04)
    call = call.map(lambda name, x: 3000 * x.sign() if name in ("student", "teacher") else x)
    call = call.to(device, torch.float16)
    results, exact = call.results(), call.to(device, torch.float64).results(reference_of(call))
    assert all(x.isfinite().all() for x in results.values())
    assert results["output 0"].item() == pytest.approx(exact["output 0"].item(), rel=1e-3)
    assert_accurate(call)


@pytest.mark.parametrize("offset", [-90.0, 90.0])
def test_logits_far_from_zero(device, offset):
    """Once sharpened they are near 1000: a padded lane's 0 would win, or exp would overflow."""
    call = dino_loss_call(2).map(lambda name, x: x + offset if name in ("student", "teacher") else x)
    assert_accurate(call.to(device))


@pytest.mark.parametrize("direction", [-1, 1])
def test_logits_that_rise_or_fall_across_the_tiles(device, direction):
    ramp = direction * torch.linspace(0, 20, 2100)
    assert_accurate(dino_loss_call(1, 2100, 2).map(lambda _, x: x + ramp if x.ndim == 3 else x).to(device))


def test_teacher_logits_of_minus_infinity(device):
    """They fill the first tile, where an online softmax subtracts -inf from -inf."""
    call = dino_loss_call(1, 1100, 2).to(device)
    call.arguments["teacher"][..., :1050] = -torch.inf
    assert call()[0].isfinite()
    assert_accurate(call)


@each_dtype
def test_equal_logits_give_log_k(device, dtype):
    call = dino_loss_call(2).map(lambda _, x: torch.ones_like(x)).to(device, dtype)
    assert call()[0].item() == pytest.approx(math.log(67), rel=1e-6)
    assert_accurate(call, cancelling=1 / 67)


@both_forms
def test_one_prototype_gives_zero_loss(device, make):
    assert_accurate(make(2, 1).to(device), cancelling=8)


@pytest.mark.only_on("native", "triton")
@pytest.mark.above_kernels
@pytest.mark.parametrize("op", ["dino_loss", "dino_head_loss", "ibot_loss", "ibot_head_loss"])
def test_saved_tensors_do_not_grow_with_the_prototypes(target, device, op):
    if target.backend == "triton" and "head" in op:
        pytest.skip("these keep the prototypes' gradient, which tests/kernels/test_distillation.py bounds")
    few, many = (saved_bytes(sample(op, prototypes=count).to(device)) for count in (10, 3000))
    assert 0 < few == many


@pytest.mark.only_on("native", "triton")
@pytest.mark.above_kernels
@both_forms
def test_a_center_that_changes_before_the_backward_pass(device, make):
    call = make().to(device).tracked()
    loss = call()[0]
    call.arguments["center"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@given(st.integers(1, 5), st.integers(2, 70), st.integers(2, 4), st.integers(1, 3), dtypes)
def test_any_call(device, batch, prototypes, views, teacher_views, dtype):
    torch.manual_seed(0)
    assert_accurate(dino_loss_call(batch, prototypes, views, teacher_views).to(device, dtype))


@both_forms
@pytest.mark.parametrize("views", [(1, 1), (0, 2), (3, 0)], ids=label)
def test_views_with_no_pair_are_refused(make, views):
    with pytest.raises(ValueError, match="there is no pair"):
        make(2, 5, *views)()


@both_forms
def test_a_student_temperature_that_needs_a_gradient_is_refused(make):
    with pytest.raises(ValueError, match="student_temperature gets no gradient"):
        make().tracked(["student_temperature"])()
