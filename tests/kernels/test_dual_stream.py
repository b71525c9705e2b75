"""The dual stream's seams that the ops' tests reach only at sizes too large for the interpreter."""

import pytest
import torch

from tests.support.accuracy import assert_accurate, label
from tilefuse.check import dual_stream_call

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")


@pytest.mark.parametrize("widths", [(3, 7, 5), (7, 3, 5), (7, 3, 5, 4)], ids=label)
def test_a_batch_in_several_chunks(device, widths, monkeypatch):
    monkeypatch.setattr("tilefuse.kernels.dual_jacobians._SCRATCH_BYTES", 1)
    assert_accurate(dual_stream_call(2, widths).to(device))


def test_layers_wider_than_a_program(device):
    assert_accurate(dual_stream_call(1, (131, 130, 129)).to(device, torch.bfloat16))
