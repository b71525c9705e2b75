import itertools
import multiprocessing
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.data.samples import everything, shades, tree
from tilefuse.data import open_data, ordered_batches, steps_per_epoch, training_batches


def _numbered(count):
    return open_data(torch.arange(count, dtype=torch.uint8)[:, None, None].expand(-1, 5, 6)).train


def _first(steps, images, batch_size, *, seed=0, **options):
    batches = training_batches(images, batch_size, side=4, seed=seed, **options)
    return [shades(pixels) for pixels, _ in itertools.islice(batches, steps)]


@given(st.integers(3, 40), st.integers(3, 50), st.integers(1, 3), st.integers(-5, 5), st.integers(0, 30))
def test_a_batch_depends_only_on_the_seed_and_the_step(count, batch_size, ranks, seed, start):
    images = _numbered(count)
    steps, size = steps_per_epoch(images, batch_size), min(count, batch_size)
    global_batches = _first(start + steps + 1, images, batch_size, seed=seed)
    assert {len(batch) for batch in global_batches} == {size}
    assert len(set(itertools.chain(*global_batches[:steps]))) == steps * size > count - size
    options = {"seed": seed, "start": start, "ranks": ranks}
    by_rank = [_first(2, images, batch_size, rank=rank, **options) for rank in range(ranks)]
    for step, local_batches in enumerate(zip(*by_rank, strict=True), start):
        assert list(itertools.chain(*local_batches)) == global_batches[step]
        assert max(map(len, local_batches)) - min(map(len, local_batches)) <= 1


def test_each_epoch_and_seed_has_its_own_order():
    images = _numbered(30)
    orders = _first(2, images, 30) + _first(2, images, 30, seed=1) + _first(1, images, 30, start=10**12)
    assert len(set(map(tuple, orders))) == 5


def test_subsets_keep_pixels_and_labels_together(tmp_path):
    images = open_data(tree(tmp_path, "a/0.png", "b/1.png", "c/2.png")).train
    part = images.subset([2, 0, 1]).subset(torch.tensor([True, False, True]))
    pixels, _, indices = everything(part)
    assert (shades(pixels), part.labels.tolist(), indices.tolist()) == ([102, 101], [2, 1], [0, 1])
    assert part.name(0) == str(tmp_path / "c/2.png")
    assert shades(everything(_numbered(9).subset([7, 2]))[0]) == [7, 2]
    assert list(ordered_batches(images.subset([]), 4, side=4)) == []


@pytest.fixture
def damaged(tmp_path):
    """Forty images, of which number 3 is empty and number 35 vanishes."""
    images = open_data(tree(tmp_path, *(f"{number:02}.png" for number in range(40)))).train
    (tmp_path / "03.png").write_bytes(b"")
    (tmp_path / "35.png").unlink()
    return images


def test_training_batches_stay_full_and_the_same_with_workers(damaged, tmp_path, caplog):
    state = torch.get_rng_state()
    batches = _first(4, damaged, 40, workers=2)
    assert damaged.unreadable == {
        str(tmp_path / "03.png"): "the file is empty",
        str(tmp_path / "35.png"): "No such file or directory",
    }
    assert [len(batch) for batch in batches] == [40] * 4
    assert set(batches[0]) == set(range(100, 140)) - {103, 135}
    assert batches[2:] == _first(2, open_data(damaged).train, 40, start=2, workers=0)
    assert batches[3][20:] == _first(1, damaged, 40, start=3, rank=1, ranks=2, workers=0)[0]
    assert len(caplog.messages) == 2
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("workers", [0, 2])
def test_ordered_batches_skip_unreadable_images(damaged, workers):
    pixels, sizes, indices = everything(damaged, workers=workers)
    assert indices.tolist() == [x for x in range(40) if x not in (3, 35)]
    assert shades(pixels) == (indices + 100).tolist()
    assert sizes.tolist() == [[4, 6]] * 38
    assert [len(x) for x, *_ in ordered_batches(damaged.subset([3, 4]), 1, side=4, workers=workers)] == [1]


@pytest.mark.parametrize("workers", [0, 1])
def test_nothing_readable_is_an_error(damaged, workers):
    with pytest.raises(ValueError, match=r"\Anone of the 2 images can be read; .*png"):
        _first(1, damaged.subset([3, 35]), 2, workers=workers)
    with pytest.raises(ValueError, match="none of the 2 images can be read"):
        everything(damaged.subset([3, 35]), workers=workers)


def test_workers_ignore_ctrl_c_and_exit_with_the_iterator(damaged):
    others = set(multiprocessing.active_children())
    batches = training_batches(damaged, 4, side=4, seed=0, workers=1)
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    assert os.getpgid(worker.pid) != os.getpgrp()
    del batches
    assert not worker.is_alive()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 1, "ranks": 2}, "each of 2 ranks needs an image"),
        ({"ranks": 4}, "there are 3 images"),
        ({"rank": 1}, "rank must be"),
        ({"start": -1}, "start must be"),
        ({"workers": -1}, "workers must be"),
    ],
)
def test_wrong_arguments_are_refused_at_the_call(options, message):
    with pytest.raises(ValueError, match=message):
        training_batches(_numbered(3), **{"batch_size": 8, "side": 4, "seed": 0} | options)
