"""Small matrices of scores are kept for the backward pass, which changes no bit."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.support.accuracy import assert_same_bits, each_dtype
from tests.support.calls import Launches, saved_bytes
from tilefuse import check
from tilefuse.ops import kept_scores

pytestmark = pytest.mark.only_on("native")

CALLS = {
    "affinity_readout": lambda: check.affinity_readout_call(2, 201, 299, 131),
    "dino_head_loss": lambda: check.dino_head_loss_call(131, 201, width=131, teacher_width=65),
    "ibot_head_loss": lambda: check.ibot_head_loss_call(333, 201, width=65, teacher_width=131),
}
each_op = pytest.mark.parametrize("op", CALLS)


@each_op
@each_dtype
def test_kept_scores_give_the_bits_of_recomputed_ones(op, device, dtype, monkeypatch):
    call = CALLS[op]().to(device, dtype)
    kept, kept_bytes = call.results(), saved_bytes(call)
    monkeypatch.setattr(kept_scores, "_SMALL_COUNT", 0)
    assert saved_bytes(call) < kept_bytes / 10
    assert_same_bits(call.results(), kept)


@each_op
@pytest.mark.per_backend
def test_opcheck(op, device):
    with Launches() as launches:
        CALLS[op]().to(device).tracked()()
    [(operator, arguments)] = launches.seen
    assert operator.name().endswith("_keeping")
    leaves = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments)
    torch.library.opcheck(operator, leaves)


@pytest.mark.per_backend
def test_large_scores_are_not_kept(device):
    assert saved_bytes(check.affinity_readout_call(1, 1100, 1000, 64).to(device)) < 1 << 15
