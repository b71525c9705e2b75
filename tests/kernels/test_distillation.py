"""The seams of the distillation and Sinkhorn kernels, at sizes that the interpreter can run."""

import pytest
import torch

import tilefuse
from tests.support.accuracy import assert_accurate, each_dtype
from tilefuse import check

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")

from tilefuse.kernels import dino_head_loss, distillation, sinkhorn  # noqa: E402


def rising(call):
    """Each tile raises the peaks, so that what was summed before it must be rescaled."""
    return call.map(lambda _, x: x + torch.linspace(0, 2, x.shape[-1]) if x.ndim > 1 else x)


@pytest.mark.parametrize("splits", [1, 2])
def test_prototypes_in_several_steps_and_splits(device, monkeypatch, splits):
    monkeypatch.setattr(distillation, "split_count", lambda *_, **__: splits)
    assert_accurate(rising(check.dino_loss_call(1, 8300, 2, 1)).to(device))
    assert_accurate(check.dino_head_loss_call(2, 300, 2, 2).to(device, torch.float16))


@each_dtype
def test_the_gradient_in_several_slabs(device, monkeypatch, dtype):
    monkeypatch.setattr(dino_head_loss, "SLAB_BYTES", 0)
    monkeypatch.setattr(dino_head_loss, "LEAST_SLAB", 32)
    assert_accurate(check.dino_head_loss_call(2, 70, 2, 2).to(device, dtype))


def test_more_samples_than_a_tile_has_rows(device):
    assert_accurate(check.dino_head_loss_call(131, 5, 2, 2).to(device, torch.float16))


@pytest.mark.parametrize(
    ("length", "loss_scale"), [(2.0**10, 2.0**-20), (2.0**-10, 2.0**19)], ids=["tiny", "huge"]
)
def test_a_gradient_of_the_logits_beyond_float16s_range(device, length, loss_scale):
    """The prototypes' length brings the features' gradient back into range."""
    factors = {"student_weight": length, "student": 1 / length}
    call = check.dino_head_loss_call(2).map(lambda name, x: x * factors.get(name, 1))
    call = call.to(device, torch.float16)

    def gradient(call, function):
        results = call.results(lambda **x: function(**x)[0] * loss_scale, ["student"])
        return results["gradient of student"]

    expected = gradient(call.map(lambda _, x: x.double()), tilefuse.reference.dino_head_loss)
    assert (gradient(call, tilefuse.dino_head_loss) - expected).abs().max() < 3e-3 * expected.abs().max()


@pytest.mark.parametrize("splits", [1, 2])
def test_sinkhorn_in_several_steps_and_splits(device, monkeypatch, splits):
    monkeypatch.setattr(sinkhorn, "split_count", lambda *_, **__: splits)
    assert_accurate(rising(check.sinkhorn_call(5, 4100, iterations=2)).to(device))
