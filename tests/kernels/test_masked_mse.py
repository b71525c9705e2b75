"""The seams of masked_mse that the ops' tests reach only at sizes too large for the interpreter."""

import pytest
import torch

from tests.support.accuracy import assert_accurate
from tilefuse.check import masked_mse_call

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")


def test_a_program_takes_several_samples(device, monkeypatch):
    monkeypatch.setattr("tilefuse.kernels.masked_mse._PROGRAMS", 1)
    assert_accurate(masked_mse_call(3, 3, (1, 1), 13, norm_pix=True).to(device))


def test_patches_too_large_for_the_registers(device):
    call = masked_mse_call(1, 3, (1, 2), 37, mask=torch.tensor([[False, True]]), norm_pix=True)
    assert_accurate(call.to(device))
