import itertools
import multiprocessing
import threading
import time

import pytest
import torch

from tests.data.samples import shades, tree
from tilefuse.data import open_data, training_batches
from tilefuse.data.prefetch import prefetch
from tilefuse.data.transfer import Transfer


def _threads():
    return [thread for thread in threading.enumerate() if thread.name == "tilefuse-prefetch"]


@pytest.mark.parametrize("count", [0, 1, 5])
def test_the_items_come_in_order_and_then_their_error(count):
    def failing():
        yield from range(count)
        raise KeyError("late")

    assert list(prefetch((x for x in range(count)), threading.Event())) == list(range(count))
    items = prefetch(failing(), threading.Event())
    assert list(itertools.islice(items, count)) == list(range(count))
    with pytest.raises(KeyError, match="late"):
        next(items)
    assert not _threads()


def test_it_works_two_items_ahead_and_closes_its_source():
    makers, third, closed = [], threading.Event(), threading.Event()

    def source():
        try:
            while True:
                makers.append(threading.current_thread())
                if len(makers) == 3:
                    third.set()
                yield
        finally:
            closed.set()

    items = prefetch(source(), threading.Event())
    next(items)
    assert third.wait(30)
    time.sleep(0.02)  # time enough for a fourth
    (thread,) = _threads()
    items.close()
    assert makers == [threading.current_thread(), thread, thread]
    assert closed.is_set()
    assert not thread.is_alive()


def test_closing_stops_an_item_half_way():
    stop, begun, stopped = threading.Event(), threading.Event(), []

    def slow():
        yield
        begun.set()
        stopped.append(stop.wait(30))

    items = prefetch(slow(), stop)
    next(items)
    assert begun.wait(30)
    items.close()
    assert stopped == [True]


def test_batches_are_the_same_and_the_thread_and_the_workers_end_with_them(tmp_path):
    images = open_data(tree(tmp_path, *(f"{number:02}.png" for number in range(40)))).train
    others = set(multiprocessing.active_children())
    plain = training_batches(images, 40, side=4, seed=0, workers=0)
    ahead = training_batches(images, 40, side=4, seed=0, workers=2, device="cpu")
    for _ in range(4):
        torch.testing.assert_close(next(ahead), next(plain), rtol=0, atol=0)
    assert len(_threads()) == 1
    ahead.close()
    assert not _threads()
    assert set(multiprocessing.active_children()) == others


class _Numbers:
    """Image k has the shade k, and `faults` maps an index to the error that reading it raises."""

    def __init__(self):
        self.faults = {}

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index in self.faults:
            raise self.faults[index]
        return torch.full((3, 5, 5), index, dtype=torch.uint8)


@pytest.mark.parametrize("error", [ValueError, ZeroDivisionError])
def test_skips_and_errors_surface_at_their_own_step(error):
    dataset = _Numbers()
    images = open_data(dataset).train
    seed = 1  # with which the broken image is not the torn one's replacement
    order = shades(next(training_batches(images, 6, side=4, seed=seed, workers=0))[0])
    dataset.faults = {order[1]: OSError("torn"), order[2]: error("broken")}
    batches = training_batches(images, 1, side=4, seed=seed, workers=1, device="cpu")
    next(batches)
    time.sleep(0.1)  # lets the thread reach both
    assert not images.unreadable
    next(batches)
    assert images.unreadable == {f"item {order[1]}": "torn"}
    with pytest.raises(error, match="broken"):
        next(batches)
    assert not _threads()


@pytest.mark.parametrize(("data", "workers"), [(_Numbers(), 0), (torch.rand(6, 3, 5, 5), 2)])
def test_no_thread_reads_a_dataset_or_serves_a_cpu_from_memory(data, workers):
    batches = training_batches(open_data(data).train, 2, side=4, seed=0, workers=workers, device="cpu")
    assert [len(pixels) for pixels, _ in itertools.islice(batches, 3)] == [2] * 3
    assert not _threads()


def test_a_thread_takes_images_from_memory_to_another_device():
    batches = training_batches(open_data(torch.rand(6, 3, 5, 5)).train, 2, side=4, seed=0, device="meta")
    for pixels, sizes in itertools.islice(batches, 4):
        assert (pixels.is_meta, pixels.shape, sizes.is_meta) == (True, (2, 3, 5, 5), True)
    assert len(_threads()) == 1
    batches.close()
    assert not _threads()


def test_a_side_stream_that_fails_is_given_up_in_one_line(monkeypatch, caplog):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: not supported\nand some advice")

    monkeypatch.setattr(torch.cuda, "Stream", fail)
    Transfer(torch.device("cuda"))
    (line,) = caplog.messages
    assert line == "copying batches without pinned memory or a side stream: CUDA error: not supported"
