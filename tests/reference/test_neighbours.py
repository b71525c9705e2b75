import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tilefuse import reference


def test_knn_sorts_each_querys_cosines():
    queries, bank = torch.randn(4, 5), torch.randn(11, 5)
    for query, cosines, indices in zip(queries, *reference.knn(queries, bank, 3), strict=True):
        scores = [F.cosine_similarity(query, row, dim=0).item() for row in bank]
        assert indices.tolist() == sorted(range(11), key=lambda row: -scores[row])[:3]
        assert cosines.tolist() == pytest.approx(sorted(scores, reverse=True)[:3])


def test_knn_equals_faiss():
    faiss = pytest.importorskip("faiss")
    queries, bank = torch.randn(9, 16).float(), torch.randn(200, 16).float()
    index = faiss.IndexFlatIP(16)
    index.add(F.normalize(bank).numpy())
    theirs = index.search(F.normalize(queries).numpy(), 7)
    assert_close(reference.knn(queries, bank, 7), tuple(map(torch.from_numpy, theirs)))


@pytest.mark.parametrize(("top_k", "radius"), [(3, 1), (1, 0), (12, 1), (4, None), (100, 2)])
@pytest.mark.parametrize("ties", [False, True])
def test_propagate_labels_mixes_the_best_matches_in_each_window(top_k, radius, ties):
    features, labels = torch.randn(3, 4, 5, 2), torch.rand(2, 4, 5, 3)
    frames, target = (features.round() if ties else features).split(2)
    result = reference.propagate_labels(
        frames, target[0], labels, temperature=0.5, top_k=top_k, radius=radius
    )
    for y, x in itertools.product(range(4), range(5)):
        scores = {
            (f, i, j): frames[f, i, j].dot(target[0, y, x])
            for f, i, j in itertools.product(range(2), range(4), range(5))
            if radius is None or max(abs(i - y), abs(j - x)) <= radius
        }
        best = sorted(scores, key=scores.get, reverse=True)[:top_k]
        weights = {place: (scores[place] / 0.5).exp() for place in best}
        assert_close(
            result[y, x], sum(w * labels[place] for place, w in weights.items()) / sum(weights.values())
        )
