"""From a width of 512, gradients come from matrix products over blocks of targets or prototypes."""

import pytest
import torch

from tests.support.accuracy import assert_accurate, assert_same_bits, each_dtype, label
from tests.support.layouts import LAYOUTS
from tilefuse import check
from tilefuse.ops import kept_scores

pytestmark = pytest.mark.only_on("native")

CALLS = {
    "affinity_readout, one block": lambda: check.affinity_readout_call(3, 101, 37, 512),
    "affinity_readout, three blocks": lambda: check.affinity_readout_call(2, 35, 1033, 513),
    "dino_head_loss, one block": lambda: check.dino_head_loss_call(117, 67, width=513),
    "dino_head_loss, three blocks": lambda: check.dino_head_loss_call(13, 1031, width=512),
    "ibot_head_loss, two blocks": lambda: check.ibot_head_loss_call(35, 601, width=530),
}
each_call = pytest.mark.parametrize("name", CALLS)


@each_call
@each_dtype
def test_all_gradients(name, device, dtype):
    assert_accurate(CALLS[name]().to(device, dtype))


@each_call
def test_each_gradient_alone(name, device):
    call = CALLS[name]().to(device, torch.bfloat16)
    for argument in call.differentiable():
        assert_accurate(call, wrt=[argument])


@pytest.mark.parametrize("name", ["affinity_readout, three blocks", "dino_head_loss, three blocks"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
def test_layouts(name, device, layout, dtype):
    assert_accurate(CALLS[name]().to(device, dtype).map(lambda _, x: LAYOUTS[layout](x)))


@each_call
def test_recomputed_scores_give_the_bits_of_kept_ones(name, device, monkeypatch):
    call = CALLS[name]().to(device, torch.bfloat16)
    kept = call.results()
    monkeypatch.setattr(kept_scores, "_MIN_WIDTH", 1 << 20)
    assert_same_bits(call.results(), kept)


@each_call
@pytest.mark.per_backend
@pytest.mark.usefixtures("each_thread_count")
def test_any_number_of_threads(name, device):
    call = CALLS[name]().to(device)
    assert_accurate(call)
    assert_same_bits(call.results(), call.results())
