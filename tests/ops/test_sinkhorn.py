import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse
from tests.support.accuracy import assert_accurate, dtypes, each_dtype, each_shape
from tilefuse.check import sinkhorn_call

OPS = ["sinkhorn", "sinkhorn_center"]
both_ops = pytest.mark.parametrize("op", OPS)


@each_shape(  # samples, prototypes
    small=[(1, 3), (3, 1), (17, 15), (2, 1030)],
    big=[(70, 3000), (1100, 17), (5, 1024), (3, 65536)],
)
def test_sizes(device, shape, dtype):
    assert_accurate(sinkhorn_call(*shape).to(device, dtype))


@each_shape(small=[(5, 17)], big=[(70, 3000), (1100, 17)])
def test_sizes_of_the_center(device, shape, dtype):
    assert_accurate(sinkhorn_call(*shape, "sinkhorn_center").to(device, dtype))


@both_ops
def test_one_iteration(device, op):
    assert_accurate(sinkhorn_call(5, 17, op, iterations=1).to(device))


@both_ops
@pytest.mark.above_kernels
def test_the_error_does_not_grow_with_the_iterations(device, op):
    assert_accurate(sinkhorn_call(2, 1030, op, iterations=30).to(device))


@pytest.mark.above_kernels
def test_many_iterations_balance_the_prototypes(device):
    (assignment,) = sinkhorn_call(21, 7, iterations=60).to(device)()
    torch.testing.assert_close(assignment.sum(1), assignment.new_ones(21))
    torch.testing.assert_close(assignment.sum(0), assignment.new_full((7,), 3.0), rtol=1e-5, atol=0)


@pytest.mark.above_kernels
def test_the_center_gives_the_assignment(device):
    logits = sinkhorn_call().to(device).arguments["logits"]
    teacher = ((logits - tilefuse.sinkhorn_center(logits)) / 0.05).softmax(-1)
    torch.testing.assert_close(teacher, tilefuse.sinkhorn(logits))


@each_dtype
def test_logits_beyond_the_range_of_exp(device, dtype):
    call = sinkhorn_call(5, 17).map(lambda _, x: 300 * x if x.ndim else x).to(device, dtype)
    assert call()[0].isfinite().all()
    assert_accurate(call)


@both_ops
@pytest.mark.parametrize("where", [(2, slice(None)), (slice(None), 2)], ids=["sample", "prototype"])
def test_a_row_or_column_far_below_the_rest(device, op, where):
    """Its exponentials underflow beside the others', and it must still be normalised."""
    call = sinkhorn_call(5, 17, op).to(device)
    call.arguments["logits"][where] -= 30
    assert_accurate(call)


@pytest.mark.only_on("native")
def test_scales_that_drift_beyond_the_range_of_float32(device):
    """Each iteration moves weight towards the last prototypes, whose entries underflowed in the first."""
    call = sinkhorn_call(40, 3, iterations=80, temperature=0.01).to(device)
    call.arguments["logits"].mul_(0.01)[1:, 1:] -= 1.2
    assert call()[0].sum(0).tolist() == pytest.approx([40 / 3] * 3, rel=1e-3)
    assert_accurate(call)


def test_logits_of_minus_infinity(device):
    call = sinkhorn_call(5, 17).to(device)
    call.arguments["logits"][0, :16] = -torch.inf
    assert call()[0][0].tolist() == pytest.approx([0] * 16 + [1])
    assert_accurate(call)


@given(st.integers(2, 20), st.integers(2, 70), st.sampled_from(OPS), st.integers(1, 4), dtypes)
def test_any_call(device, batch, prototypes, op, iterations, dtype):
    torch.manual_seed(0)
    assert_accurate(sinkhorn_call(batch, prototypes, op, iterations=iterations).to(device, dtype))


@both_ops
@pytest.mark.parametrize(("iterations", "error"), [(0, ValueError), (2.0, TypeError)])
def test_wrong_iterations_are_refused(op, iterations, error):
    with pytest.raises(error, match="iterations must be"):
        sinkhorn_call(op=op, iterations=iterations)()
