import torch
from hypothesis import given
from hypothesis import strategies as st

from tilefuse.evaluation.splits import folds, hold_out, take_fraction

class_sizes = st.lists(st.integers(1, 30), min_size=2, max_size=6)


def shuffled_labels(sizes):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return labels[torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))]


def test_fractions_are_stratified_seeded_and_nested():
    labels = shuffled_labels([700, 250, 10])
    small, large = (take_fraction(labels, fraction, seed=3) for fraction in (0.01, 0.1))
    assert labels[small].bincount().tolist() == [7, 3, 1]
    assert labels[large].bincount().tolist() == [70, 25, 1]
    assert torch.isin(small, large).all()
    assert torch.equal(small, take_fraction(labels, 0.01, seed=3))
    assert not torch.equal(small, take_fraction(labels, 0.01, seed=4))
    assert len(take_fraction(labels, 1.0, seed=3)) == 960


def test_a_fifth_is_held_out_but_never_a_whole_class():
    labels = shuffled_labels([100, 2, 1])
    train, val = hold_out(labels, seed=0)
    assert labels[val].bincount(minlength=3).tolist() == [20, 1, 0]
    assert sorted(train.tolist() + val.tolist()) == list(range(103))


@given(class_sizes, st.integers(0, 99))
def test_folds_validate_on_each_sample_once_and_train_on_every_class(sizes, seed):
    labels = shuffled_labels(sizes)
    splits = folds(labels, seed, min_size=1000)
    spare = [row for row, label in enumerate(labels.tolist()) if sizes[label] > 1]
    assert sorted(row for split in splits for row in split.val.tolist()) == spare
    for train, val in splits:
        assert sorted(train.tolist() + val.tolist()) == list(range(len(labels)))
        assert len(labels[train].unique()) == len(sizes)


def test_a_large_set_needs_one_bounded_fold():
    (split,) = folds(torch.arange(200_000) % 1000, seed=0, min_size=10_000)
    assert len(split.val) == 20_000
