"""The views of colour photographs that self-supervised methods train on, and the one they are judged on."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import torch
from torch import Tensor

from tilefuse.ops.draw_views import check_batch, draw_views, float_sizes, moved
from tilefuse.ops.render_views import check_output, check_pixels, render_views, runs_on_triton
from tilefuse.reference.draw_views import Distribution, squeezed
from tilefuse.reference.render_views import OPTIONAL_STEPS, Draws

Color = tuple[float, float, float]

MEAN = (0.485, 0.456, 0.406)  # ImageNet's
STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class View:
    """A random resized crop, flip, colour jitter, grey, blur and solarisation, in that order, normalised.

    Each step is torchvision's. `flip`, `jitter`, `grey`, `blur` and `solarize` are probabilities.
    """

    size: int
    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)  # the crop's fraction of the area
    ratio: tuple[float, float] = (3 / 4, 4 / 3)  # its width over its height
    interpolation: str = "bilinear"  # or "bicubic"
    flip: float = 0.5
    jitter: float = 0.0
    brightness: float = 0.4  # a factor within 1 ± this
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0.1  # turns of the colour wheel, either way
    grey: float = 0.0
    blur: float = 0.0
    sigma: tuple[float, float] = (0.1, 2.0)  # pixels of the view
    solarize: float = 0.0
    mean: Color = MEAN
    std: Color = STD

    def __post_init__(self) -> None:
        check_output(self.size, self.interpolation, self.mean, self.std)
        limits = dict.fromkeys(("flip", *OPTIONAL_STEPS), 1.0)
        limits |= dict.fromkeys(("brightness", "contrast", "saturation"), 100.0) | {"hue": 0.5}
        for name, most in limits.items():
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) <= most):
                raise ValueError(f"{name} must be a number from 0 to {most:g}; got {value!r}")
        for name in ("scale", "ratio", "sigma"):
            pair = getattr(self, name)
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and 0 < pair[0] <= pair[1] < math.inf):
                raise ValueError(f"{name} must be two positive numbers, the smaller first; got {pair}")

    def __call__(
        self,
        pixels: Tensor,
        generator: torch.Generator,
        sizes: Tensor | None = None,
        copies: int = 1,
        *,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """(copies·B, 3, size, size), channels last, from RGB pixels.

        The arguments are an Augmentation's. Without a `dtype` the views are float32, or float64 from float64
        pixels, under autocast too.
        """
        draws = self.draw(pixels, generator, sizes, copies)
        # A subclass's `render` may take no dtype.
        return self.render(pixels, draws) if dtype is None else self.render(pixels, draws, dtype=dtype)

    def render(self, pixels: Tensor, draws: Draws, *, dtype: torch.dtype | None = None) -> Tensor:
        """The views that this view's `draws` describe."""
        return _render([self], pixels, draws, dtype)

    def draw(self, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None, copies: int) -> Draws:
        """All that is random about the views, with a row for each."""
        return draw_views(pixels, generator, sizes, copies, [self._distribution()])

    def _distribution(self) -> Distribution:
        def around_one(spread: float) -> tuple[float, float]:
            return max(1 - spread, 0), 1 + spread

        return Distribution(
            scale=self.scale,
            ratio=self.ratio,
            brightness=around_one(self.brightness),
            contrast=around_one(self.contrast),
            saturation=around_one(self.saturation),
            hue=(-self.hue, self.hue),
            sigma=self.sigma,
            flip=self.flip,
            jitter=self.jitter,
            grey=self.grey,
            blur=self.blur,
            solarize=self.solarize,
        )


def cat_views(
    views: Sequence[View],
    pixels: Tensor,
    generator: torch.Generator,
    sizes: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.cat([view(pixels, generator, sizes, dtype=dtype) for view in views])`.

    On a GPU, views that share their size, interpolation, mean and std are rendered together, with no copy.
    """
    outputs = {(x.size, x.interpolation, *x.mean, *x.std) for x in views}
    check_pixels(pixels)
    if len(outputs) != 1 or not runs_on_triton(pixels):
        return torch.cat([view(pixels, generator, sizes, dtype=dtype) for view in views])
    draws = draw_views(pixels, generator, sizes, 1, [view._distribution() for view in views])
    return _render(views, pixels, draws, dtype)


def center_view(
    pixels: Tensor,
    sizes: Tensor | None,
    size: int,
    *,
    crop: float = 1.0,
    interpolation: str = "bicubic",
    mean: Color = MEAN,
    std: Color = STD,
) -> Tensor:
    """The central square that spans `crop` of each image's shorter side: (B, 3, size, size), normalised."""
    check_output(size, interpolation, mean, std)
    if not 0 < crop <= 1:
        raise ValueError(f"crop must be above 0 and at most 1; got {crop}")
    check_batch(pixels, sizes)
    sizes = float_sizes(pixels, sizes)
    boxes = squeezed(_center_boxes(sizes, size, crop), sizes, *pixels.shape[2:])
    return render_views(pixels, Draws.only_crop(boxes), size, interpolation, mean, std, OPTIONAL_STEPS)


def mean_and_std(images: Tensor, mean: Color = MEAN, std: Color = STD) -> tuple[Tensor, Tensor]:
    """Each (3, 1, 1), in the dtype and on the device of `images`."""
    both = moved(torch.tensor([mean, std], dtype=images.dtype, device="cpu"), images)[..., None, None]
    return both[0], both[1]


def _render(views: Sequence[View], pixels: Tensor, draws: Draws, dtype: torch.dtype | None) -> Tensor:
    first = views[0]
    unused = [step for step in OPTIONAL_STEPS if not any(getattr(view, step) for view in views)]
    return render_views(pixels, draws, first.size, first.interpolation, first.mean, first.std, unused, dtype)


def _center_boxes(sizes: Tensor, size: int, crop: float) -> Tensor:
    """What is left by resizing the shorter side to `size / crop` and keeping the central size×size."""
    resized = (sizes * math.floor(size / crop) / sizes.amin(1, keepdim=True)).floor()
    corners = ((resized - size) / 2).round()
    return torch.cat([corners * sizes / resized, size * sizes / resized], dim=1)
