import pytest
import torch

from tilefuse.evaluation import few_label_accuracy


def score(per_class):
    # The query is of class 0. One row of that class is nearer by cosine than all of class 1, and one is not.
    bank, labels = torch.tensor([[0.1, 0.0], [-1, 0], [9, 9], [9, 8]]), torch.tensor([0, 0, 1, 1])
    query, generator = torch.tensor([[9.0, 1.0]]), torch.Generator()
    return few_label_accuracy(
        bank, labels, query, labels[:1], per_class=per_class, draws=200, generator=generator
    )


def test_only_the_labelled_rows_count():
    assert score(per_class=2) == 100
    assert 40 < score(per_class=1) < 60
    with pytest.raises(ValueError, match="from 1 to 2"):
        score(per_class=3)
