import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tilefuse import reference


def anchor_loss(anchor, positive, others, temperature, similarity=F.cosine_similarity):
    """One anchor's loss, written out."""
    weights = [(similarity(anchor, x, dim=0) / temperature).exp() for x in [positive, *others]]
    return -(weights[0] / sum(weights)).log()


def without(rows, *indices):
    return [row for index, row in enumerate(rows) if index not in indices]


def test_nt_xent_is_each_rows_cross_entropy_over_the_others():
    a, b = torch.randn(2, 4, 5)
    rows = [*a, *b]
    partner = [4, 5, 6, 7, 0, 1, 2, 3]
    losses = torch.stack(
        [anchor_loss(rows[i], rows[j], without(rows, i, j), 0.3) for i, j in enumerate(partner)]
    )
    assert_close(reference.nt_xent(a, b, temperature=0.3, reduction="none"), losses)
    assert_close(reference.nt_xent(a, b, temperature=0.3, reduction="sum"), losses.sum())
    order = [0, 4, 1, 5, 2, 6, 3, 7]
    assert_close(
        reference.nt_xent(torch.stack(rows)[order], temperature=0.3, reduction="none"), losses[order]
    )


def test_nt_xent_equals_lightlys(lightly):
    views = torch.randn(2, 17, 9, requires_grad=True)
    ours, theirs = reference.nt_xent(*views, temperature=0.1), lightly.NTXentLoss(temperature=0.1)(*views)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, views), torch.autograd.grad(theirs, views))


def test_orthogonal_pairs():
    rows = torch.eye(4)
    assert reference.nt_xent(rows, 3 * rows).item() == pytest.approx(math.log(1 + 6 * math.exp(-2)))
    assert reference.info_nce(rows, 3 * rows).item() == pytest.approx(math.log1p(3 * math.exp(-1 / 0.07)))


@pytest.mark.parametrize(
    ("normalize", "similarity"), [(True, F.cosine_similarity), (False, torch.linalg.vecdot)]
)
def test_info_nce_is_each_querys_cross_entropy(normalize, similarity):
    query, key, queue = torch.randn(4, 5), torch.randn(4, 5), torch.randn(7, 5)
    options = {"temperature": 0.3, "reduction": "none", "normalize": normalize}

    def losses(anchors, positives, others):
        return torch.stack(
            [anchor_loss(anchors[i], positives[i], others(i), 0.3, similarity) for i in range(4)]
        )

    query_to_key, key_to_query = (
        losses(query, key, lambda i: without(key, i)),
        losses(key, query, lambda i: without(query, i)),
    )
    assert_close(reference.info_nce(query, key, queue, **options), losses(query, key, lambda _: queue))
    assert_close(reference.info_nce(query, key, **options), query_to_key)
    assert_close(reference.info_nce(query, key, symmetric=True, **options), (query_to_key + key_to_query) / 2)
