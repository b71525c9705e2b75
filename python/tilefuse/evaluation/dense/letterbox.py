"""Letterboxing: scales and pads images of any size, with their masks and boxes, to one input size."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import clip_boxes_to_image
from torchvision.transforms.functional import normalize, to_tensor

from tilefuse.data.annotations import VOID, AnnotatedImage, Size

MULTIPLE = 32  # the input's sides are multiples of this, so that every stride divides them
_SCALE_RANGE = 0.7, 1.3
_MIN_VISIBLE = 0.2  # a cropped box is kept if this fraction of its area remains

Item = TypeVar("Item")
Read = TypeVar("Read")


class Placement(NamedTuple):
    """An image's scaled size and its offset in the input. What falls outside is cropped."""

    size: Size
    top: int = 0
    left: int = 0
    flip: bool = False


@dataclass(frozen=True)
class Letterbox:
    size: Size  # of the network's input
    side: int  # each image's longer side is scaled to this
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @staticmethod
    def size_for(samples: Sequence[AnnotatedImage], side: int, multiple: int) -> Size:
        """The smallest input size, in multiples of `multiple`, that fits every scaled image."""
        aspects = np.array([np.divide(sample.size, max(sample.size)) for sample in samples]).max(0)
        height, width = (multiple * math.ceil(max(1, round(side * x)) / multiple) for x in aspects)
        return height, width

    def eval_placement(self, sample: AnnotatedImage, zoom: float = 1.0) -> Placement:
        """For evaluation: scaled to fit, at the top left."""
        height, width = sample.size
        scale = zoom * min(self.side / max(height, width), self.size[0] / height, self.size[1] / width)
        return Placement((max(1, round(scale * height)), max(1, round(scale * width))))

    def random_placement(self, sample: AnnotatedImage, generator: np.random.Generator) -> Placement:
        """For training: a random scale, offset and horizontal flip."""
        size = self.eval_placement(sample, generator.uniform(*_SCALE_RANGE)).size
        top, left = (
            round(generator.random() * (outer - inner)) for outer, inner in zip(self.size, size, strict=True)
        )
        return Placement(size, top, left, bool(generator.random() < 0.5))

    def pixels(self, sample: AnnotatedImage, placement: Placement) -> Tensor:
        """The normalised image (3, H, W), padded with zeros."""
        picture = sample.load_image(placement.size).resize(placement.size[::-1], Image.Resampling.BILINEAR)
        return self._pad(normalize(to_tensor(picture), self.mean, self.std), placement, 0)

    def mask(self, sample: AnnotatedImage, placement: Placement) -> Tensor:
        """int64 class ids (H, W), padded with VOID."""
        assert sample.mask is not None
        return self.place(sample.mask(), placement, VOID).long()

    def place(self, values: np.ndarray, placement: Placement, fill: int) -> Tensor:
        """Scales and pads a map (H, W) of integers, with no interpolation."""
        scaled = Image.fromarray(values).resize(placement.size[::-1], Image.Resampling.NEAREST)
        return self._pad(torch.from_numpy(np.array(scaled)), placement, fill)

    def boxes(self, corners: Tensor, sample: AnnotatedImage, placement: Placement) -> tuple[Tensor, Tensor]:
        """Maps boxes (N, 4) to input coordinates. Also returns a mask (N,) of those still visible."""
        height, width = placement.size
        boxes = corners * torch.tensor([width / sample.size[1], height / sample.size[0]] * 2)
        if placement.flip:
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        boxes += torch.tensor([placement.left, placement.top] * 2)
        clipped = clip_boxes_to_image(boxes, self.size)
        full, visible = (x[:, 2:] - x[:, :2] for x in (boxes, clipped))
        return clipped, (visible.amin(1) >= 1) & (visible.prod(1) >= _MIN_VISIBLE * full.prod(1))

    def _pad(self, values: Tensor, placement: Placement, fill: int) -> Tensor:
        (height, width), top, left, flip = placement
        margins = left, self.size[1] - width - left, top, self.size[0] - height - top
        return torch.nn.functional.pad(values.flip(-1) if flip else values, margins, value=fill)


def read_ahead(read: Callable[[Item], Read], items: Iterable[Item], count: int) -> Iterator[list[Read]]:
    """Yields `read(item)` in lists of `count`, prefetching one list. Pillow releases the GIL to decode."""
    stream = iter(items)
    with ThreadPoolExecutor(min(count, torch.get_num_threads())) as pool:

        def start() -> list[Future[Read]]:
            return [pool.submit(read, item) for item in itertools.islice(stream, count)]

        pending = start()
        while pending:
            ready, pending = pending, start()
            yield [future.result() for future in ready]
