import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tilefuse.chainzrule import OrdinalHead
from tilefuse.chainzrule.ensemble import Ensemble
from tilefuse.chainzrule.networks import BoundedChainzRule, init_weights


def network(seed, head, members=1):
    made = BoundedChainzRule(5, [6 * members, 4 * members], head(4 * members, 3), dreg=0.5)
    init_weights(made, generator := torch.Generator().manual_seed(seed))
    for layer in made.layers:
        layer.coefficients.data.normal_(0, 0.5, generator=generator)
    return made


ROWS = torch.randn(7, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("head", [nn.Linear, OrdinalHead])
def test_it_gives_each_members_output_and_the_merged_networks(head):
    members, merged = [network(seed, head) for seed in range(3)], network(9, head, 3)
    ensemble = Ensemble(members)
    ensemble.merge_into(merged)
    assert_close(ensemble(ROWS), torch.stack([x(ROWS) for x in (*members, merged)], dim=1))


def test_the_random_directions_estimate_dreg_and_its_gradient():
    members = [network(seed, nn.Linear) for seed in range(2)]
    exact = sum(x.forward_with_penalty(ROWS, None)[1] for x in members) / 2
    ensemble = Ensemble(members)
    _, estimate = ensemble.forward_with_penalty(ROWS.repeat(4000, 1), torch.Generator().manual_seed(0))
    assert estimate.item() == pytest.approx(exact.item(), rel=0.03)
    expected = torch.stack(torch.autograd.grad(exact, [x.layers[0].weight for x in members]))
    (found,) = torch.autograd.grad(estimate, ensemble.layers[0].weight)
    assert (found - expected).norm() < 0.05 * expected.norm()
