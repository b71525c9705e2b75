"""Four ways to train one method, from all lightly's to all ours."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

import tilefuse
from benchmarks.steps.lightly_recipes import RECIPES, transform_like
from tilefuse.bench.allocator import pages_kept
from tilefuse.data import open_data, training_batches
from tilefuse.methods import Method, Settings
from tilefuse.training import Recipe, train

# Each differs from the one before in one thing.
VARIANTS = {
    "lightly": "lightly's recipe",
    "lightly_views": "our method, lightly's views, reference ops",
    "reference_ops": "our method, our views, reference ops",
    "tilefuse": "our method, our views, fused ops",
}
_ENDLESS = 10**9
_STEPS = 10_000  # of the schedules, whose start is what is timed


class Transformed(Dataset):
    """As torchvision's CIFAR10 does it: an array in memory, to a PIL image, through the transform."""

    def __init__(self, pixels: Tensor, transform: Callable) -> None:
        self.arrays, self.transform = pixels.permute(0, 2, 3, 1).numpy(), transform

    def __len__(self) -> int:
        return len(self.arrays)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.arrays[index]))


def losses(
    variant: str, name: str, settings: Settings, pixels: Tensor, precision: str, workers: int
) -> Iterator[float]:
    """Yields the loss of one training step at a time. `pixels` are uint8 (N, 3, H, W)."""
    torch.manual_seed(0)
    method = settings.build()
    if variant in ("lightly", "lightly_views"):
        batches = _lightly_batches(pixels, transform_like(name, method), settings.batch_size, workers)
    else:
        images = open_data(pixels).train
        batches = training_batches(images, settings.batch_size, side=settings.image_size, seed=0)

    if variant == "lightly":
        method = RECIPES[name](method, settings)
    elif variant == "lightly_views":
        _accept_augmented_views(name, method)
    elif variant == "reference_ops":
        method.views = tilefuse.backend("native")(method.views)
    if precision == "bf16":
        method.backward = torch.autocast("cpu", torch.bfloat16)(method.backward)

    recipe = Recipe.from_settings(settings, _STEPS)
    backend = contextlib.nullcontext() if variant == "tilefuse" else tilefuse.backend("reference")
    with backend, pages_kept():
        yield from train(method, batches, recipe, torch.Generator())


def _lightly_batches(pixels: Tensor, transform: Callable, batch_size: int, workers: int) -> DataLoader:
    """With no pause between epochs."""
    dataset = Transformed(pixels, transform)
    sampler = RandomSampler(dataset, num_samples=_ENDLESS)
    return DataLoader(dataset, batch_size, sampler=sampler, num_workers=workers)


def _accept_augmented_views(name: str, method: Method) -> None:
    if name == "mae":
        method.augment = None  # its `views` still draws the masks
    elif name == "dino":
        method.views = lambda crops, _: (torch.cat(crops[:2]), torch.cat(crops[2:]))
    elif name == "simclr":
        method.views = lambda views, _: (torch.cat(views),)
    else:
        method.views = lambda views, _: views
