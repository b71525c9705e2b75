import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from tests.data.samples import everything, noise
from tilefuse.data import open_data, training_batches

PIXELS = torch.from_numpy(noise(5, 3, 8, 8))
LABELS = [2, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("item", "labels"),
    [
        (lambda x, y: x, None),
        (lambda x, y: (x / 255, torch.tensor(y)), LABELS),
        (lambda x, y: [x.permute(1, 2, 0).numpy(), np.int32(y), "more"], LABELS),
        (lambda x, y: {"image": Image.fromarray(x.permute(1, 2, 0).numpy()), "label": y}, LABELS),
        (lambda x, y: (x, "a caption"), None),
        (lambda x, y: (x, -1), None),
    ],
)
def test_kinds_of_item(item, labels):
    images = open_data([item(x, y) for x, y in zip(PIXELS, LABELS, strict=True)]).train
    assert torch.equal(everything(images)[0], PIXELS)
    assert images.labels is None if labels is None else images.labels.tolist() == labels


def test_a_tensor_keeps_its_size_and_dataset_items_are_resized():
    assert torch.equal(everything(open_data((PIXELS / 255).requires_grad_()).train, side=4)[0], PIXELS)
    pixels, sizes, _ = everything(open_data([noise(6, 9), noise(20, 7, 3)]).train, side=4)
    assert (pixels.shape, sizes.tolist()) == ((2, 3, 4, 4), [[6, 9], [20, 7]])


def test_targets_count_only_if_the_items_agree():
    dataset = TensorDataset(PIXELS, torch.tensor(LABELS))
    dataset.targets = [0] * 5
    assert open_data(dataset).train.subset([2, 0]).labels.tolist() == [1, 2]


class RandomItems(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            raise FileNotFoundError(2, "No such file", "two.png")
        draws = torch.rand(()).item(), random.random(), np.random.rand()
        return torch.tensor(draws)[:, None, None].expand(3, 8, 8), index


def test_random_transforms_are_seeded_and_preserve_the_global_rngs():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]

    before = states()
    images = open_data(RandomItems()).train
    batches = training_batches(images, 4, side=8, seed=0, workers=0)
    first, second = next(batches)[0], next(batches)[0]
    assert torch.equal(second, next(training_batches(images, 4, side=8, seed=0, start=1, workers=1))[0])
    assert first.sum() != second.sum()
    assert images.fingerprint() == images.fingerprint()
    assert images.labels[[0, 1, 3]].tolist() == [0, 1, 3]
    assert images.unreadable == {"item 2": "two.png: No such file"}
    assert states() == before


class Endless(IterableDataset):
    def __iter__(self):
        return iter(PIXELS)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Endless(), "IterableDataset cannot be shuffled or resumed"),
        (None, "got NoneType"),
        ("", "path is empty"),
        ([], "empty"),
        ([b"a.png"], "item 0 of the Dataset: .* got bytes"),
        ([{"photo": PIXELS[0]}], r"keys \['photo'\]"),
        (TensorDataset(PIXELS / 64 - 2), "item 0 .* not normalised"),
    ],
)
def test_invalid_sources_are_refused(source, message):
    with pytest.raises(ValueError, match=message):
        open_data(source)


def test_a_bad_item_in_a_worker_gives_a_one_line_error():
    with pytest.raises(ValueError, match=r"\Aitem 1 of the Dataset: .* got int\Z"):
        everything(open_data([PIXELS[0], 7]).train, workers=1)
