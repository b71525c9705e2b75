"""Times a batch's augmentations on the CPU: torchvision per PIL image, the reference, and the kernel.

python -m benchmarks.views
"""

import statistics
import timeit
from collections.abc import Callable

import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

import tilefuse
from benchmarks.tables import table
from tilefuse.bench.allocator import pages_kept
from tilefuse.views import View

COLORS = {"jitter": 0.8, "grey": 0.2, "blur": 0.5}
DINO = COLORS | {"interpolation": "bicubic"}
# name: (batch size, image size, {view: copies per image})
CASES = {
    "256 images of 32², 2 views": (256, 32, {View(32, **COLORS): 2}),
    "the same, 2 crops of 32² and 8 of 16²": (
        256,
        32,
        {View(32, scale=(0.4, 1), **DINO): 2, View(16, scale=(0.05, 0.4), **DINO): 8},
    ),
    "32 images of 256², 2 views of 224²": (32, 256, {View(224, **COLORS): 2}),
}


def torchvision_transform(view: View) -> v2.Compose:
    jitter = v2.ColorJitter(view.brightness, view.contrast, view.saturation, view.hue)
    steps = [
        v2.RandomResizedCrop(view.size, view.scale, interpolation=InterpolationMode(view.interpolation)),
        v2.RandomHorizontalFlip(view.flip),
        v2.RandomApply([jitter], view.jitter),
        v2.RandomGrayscale(view.grey),
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, scale=True),
        v2.RandomApply([v2.GaussianBlur(view.size // 10 | 1, view.sigma)], view.blur),  # SimCLR's kernel
        v2.Normalize(view.mean, view.std),
    ]
    return v2.Compose(steps)


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    return 1000 * statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def times(count: int, side: int, views: dict[View, int]) -> tuple[float, float, float]:
    arrays, generator = torch.randint(256, (count, side, side, 3), dtype=torch.uint8), torch.Generator()
    pixels, images = arrays.permute(0, 3, 1, 2), [Image.fromarray(array) for array in arrays.numpy()]
    transforms = [(torchvision_transform(view), copies) for view, copies in views.items()]

    def one_by_one() -> list[torch.Tensor]:
        return [torch.stack(list(map(transform, images * copies))) for transform, copies in transforms]

    def batched() -> list[torch.Tensor]:
        return [view(pixels, generator, copies=copies) for view, copies in views.items()]

    with tilefuse.backend("reference"):
        plain = milliseconds(batched, 7)
    return milliseconds(one_by_one, 3), plain, milliseconds(batched, 51)


if __name__ == "__main__":
    with pages_kept():
        rows = [[name, *(f"{time:.1f}" for time in times(*case))] for name, case in CASES.items()]
    print(table(["milliseconds", "torchvision", "reference", "fused"], rows))
