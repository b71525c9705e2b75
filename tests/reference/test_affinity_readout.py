import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tilefuse import reference


def test_it_is_attention():
    keys, queries, values = torch.randn(2, 7, 5), torch.randn(2, 4, 5), torch.randn(2, 7, 3)
    expected = F.scaled_dot_product_attention(queries, keys, values, scale=1 / 0.3)
    assert_close(reference.affinity_readout(keys, queries, values, temperature=0.3), expected)


def test_a_low_temperature_copies_from_the_best_match():
    features, values, order = torch.eye(4)[None], torch.randn(1, 4, 3), [2, 0, 0, 3, 1]
    copied = reference.affinity_readout(features, features[:, order], values, temperature=0.01)
    assert_close(copied, values[:, order])
