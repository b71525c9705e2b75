"""Split rows and columns, which the ops' tests reach only at sizes too large for the interpreter."""

import pytest

from tests.support.accuracy import assert_accurate
from tilefuse.check import sinkhorn_call
from tilefuse.ops import sinkhorn as operators

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")

from tilefuse.kernels import sinkhorn  # noqa: E402


@pytest.mark.parametrize("op", ["sinkhorn", "sinkhorn_center"])
def test_split_rows_and_columns(device, monkeypatch, op):
    monkeypatch.setattr(sinkhorn, "_MIN_SPLIT_STEPS", 1)
    assert_accurate(sinkhorn_call(3, 2100, op).to(device))


def test_the_steps_that_a_group_takes_between_its_collectives(device):
    def in_steps(logits, temperature, iterations):
        temperature = logits.new_full((), temperature)
        offsets, _ = operators._offsets(logits, temperature, iterations, None, "triton")
        return operators._assign(logits, offsets, temperature, "triton")

    call = sinkhorn_call(5, 17).replace(temperature=0.05, iterations=3)
    assert_accurate(call.to(device), in_steps)
