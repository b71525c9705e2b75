import copy

import pytest
import torch
import torch.nn.functional as F

from tests.methods import small
from tilefuse.methods import settings_for


def influences(embed, views):
    """(B, B): whether changing image j changes row i."""
    with torch.no_grad():
        plain = embed(views)
        changed = [embed(views.index_fill(0, torch.tensor(j), 1.0)) for j in range(len(views))]
    return torch.stack([(rows != plain).any(1) for rows in changed], dim=1)


@pytest.mark.parametrize(("count", "groups"), [(9, 3), (11, 4), (8, 2)])
def test_queries_and_keys_are_in_different_batch_norm_groups(count, groups):
    method = small.build("moco", batch_norm_groups=groups)
    views = torch.randn(count, 3, 16, 16)
    queries, keys = influences(method.queries, views), influences(method.keys, views)
    for same_group in (queries, keys):
        assert same_group.diagonal().all()  # the keys are back in order
        assert set(same_group.sum(1).tolist()) <= {count // groups, -(-count // groups)}
    # With no more images in a group than there are groups, the two have only their own image in common.
    assert (queries & keys).sum(1).max() == -(-count // groups**2)


def test_a_step_updates_the_key_network_and_enqueues_the_keys():
    method = small.build("moco", key_momentum=0.75)
    before = copy.deepcopy(method)
    small.losses(method, [0])
    for name in ("encoder", "head"):
        old, new, key = (
            getattr(*x).parameters() for x in ((before, name), (method, name), (method, f"key_{name}"))
        )
        torch.testing.assert_close(list(key), [0.75 * a + 0.25 * b for a, b in zip(old, new, strict=True)])
    _, key_views = before.views(small.batch(), torch.Generator().manual_seed(0))
    torch.testing.assert_close(method.queue.oldest_first()[-8:], F.normalize(before.keys(key_views)))


@pytest.mark.parametrize(("queue_size", "warned"), [(4, False), (8, True)])
def test_a_queue_that_holds_every_image_gets_a_warning(queue_size, warned, caplog):
    settings_for("moco", queue_size=queue_size)._warn_about_data(8)
    assert ("queue_size" in caplog.text) == warned
