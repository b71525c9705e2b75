"""Augmentations of RGB images: random views for training, and the centre crop for evaluation."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import torch
from torch import Tensor

from tilefuse.ops.draw_views import check_batch, draw_views, float_sizes, to_device_of
from tilefuse.ops.render_views import check_output, check_pixels, render_views, runs_on_triton
from tilefuse.reference.draw_views import Distribution, rescale_boxes
from tilefuse.reference.render_views import OPTIONAL_STEPS, Draws

Color = tuple[float, float, float]

MEAN = (0.485, 0.456, 0.406)  # ImageNet's
STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class View:
    """The standard self-supervised augmentation, applied to a whole batch by one fused op.

    In order: random resized crop, horizontal flip, colour jitter, greyscale, Gaussian blur, solarisation and
    normalisation. Each step matches torchvision's, and each view gets its own random parameters.

    Attributes:
        size: The side of the square output, in pixels.
        scale: The range of the crop's area, as a fraction of the image's.
        ratio: The range of the crop's aspect ratio, width / height.
        interpolation: "bilinear" or "bicubic", both antialiased.
        flip: The probability of a horizontal flip.
        jitter: The probability of colour jitter, whose four steps apply in random order.
        brightness: The jitter's brightness factor is drawn from [max(0, 1 - brightness), 1 + brightness].
        contrast: Likewise for the contrast factor.
        saturation: Likewise for the saturation factor.
        hue: The jitter's hue shift is drawn from [-hue, hue], in full turns. At most 0.5.
        grey: The probability of conversion to greyscale.
        blur: The probability of a Gaussian blur.
        sigma: The range of the blur's standard deviation, in output pixels.
        solarize: The probability of solarisation, at a threshold of 0.5.
        mean: The per-channel mean for normalisation. The default is ImageNet's.
        std: The per-channel standard deviation for normalisation. The default is ImageNet's.

    Example:
        >>> import torch
        >>> from tilefuse.views import View
        >>> pixels = torch.randint(256, (4, 3, 48, 48), dtype=torch.uint8)
        >>> view = View(32, scale=(0.2, 1.0), jitter=0.8, grey=0.2, blur=0.5)
        >>> first, second = view(pixels, torch.Generator().manual_seed(0), copies=2).chunk(2)
        >>> first.shape, torch.equal(first, second)
        (torch.Size([4, 3, 32, 32]), False)
    """

    size: int
    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    interpolation: str = "bilinear"
    flip: float = 0.5
    jitter: float = 0.0
    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.4
    hue: float = 0.1
    grey: float = 0.0
    blur: float = 0.0
    sigma: tuple[float, float] = (0.1, 2.0)
    solarize: float = 0.0
    mean: Color = MEAN
    std: Color = STD

    def __post_init__(self) -> None:
        check_output(self.size, self.interpolation, self.mean, self.std)
        limits = dict.fromkeys(("flip", *OPTIONAL_STEPS), 1.0)
        limits |= dict.fromkeys(("brightness", "contrast", "saturation"), 100.0) | {"hue": 0.5}
        for name, limit in limits.items():
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) <= limit):
                raise ValueError(f"{name} must be a number from 0 to {limit:g}; got {value!r}")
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
        """Makes `copies` random views of each image.

        Args:
            pixels: RGB (B, 3, H, W), uint8 or floats in [0, 1], with any strides.
            generator: The only source of random numbers, on the CPU or on the device of `pixels`.
            sizes: (B, 2), each image's original height and width, before it was resized to H×W. Crops are
                drawn in the original's proportions.
            copies: The number of views per image.
            dtype: The output's. The default is float32, or float64 for float64 pixels, even under autocast.

        Returns:
            (copies·B, 3, size, size), channels last. Rows k, B + k, ... are the views of image k.
        """
        draws = self.draw(pixels, generator, sizes, copies)
        # A subclass's `render` may take no dtype.
        return self.render(pixels, draws) if dtype is None else self.render(pixels, draws, dtype=dtype)

    def render(self, pixels: Tensor, draws: Draws, *, dtype: torch.dtype | None = None) -> Tensor:
        """Applies the parameters that `draw` returned. Deterministic."""
        return _render([self], pixels, draws, dtype)

    def draw(self, pixels: Tensor, generator: torch.Generator, sizes: Tensor | None, copies: int) -> Draws:
        """Samples the random parameters, one row per view. The arguments are those of `__call__`."""
        return draw_views(pixels, generator, sizes, copies, [self._distribution()])

    def _distribution(self) -> Distribution:
        def around_one(strength: float) -> tuple[float, float]:
            return max(1 - strength, 0), 1 + strength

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
    """Applies several `View`s of one size to a batch, and concatenates the results.

    Equal to `torch.cat([view(pixels, generator, sizes, dtype=dtype) for view in views])`. On a GPU, views
    with the same size, interpolation, mean and std are rendered together, with no copy.

    Returns:
        (len(views)·B, 3, size, size).

    Example:
        >>> import torch
        >>> from tilefuse.views import View, cat_views
        >>> pixels = torch.randint(256, (4, 3, 48, 48), dtype=torch.uint8)
        >>> cat_views([View(32, blur=1.0), View(32, solarize=0.2)], pixels, torch.Generator()).shape
        torch.Size([8, 3, 32, 32])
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
    """The evaluation transform: `Resize(size / crop)`, `CenterCrop(size)` and `Normalize(mean, std)`.

    Args:
        pixels: RGB (B, 3, H, W), uint8 or floats in [0, 1].
        sizes: (B, 2), each image's original height and width, or None if they are H and W.
        size: The side of the square output, in pixels.
        crop: The fraction of the shorter side that is kept, like timm's `crop_pct`.
        interpolation: "bilinear" or "bicubic".
        mean: The per-channel mean for normalisation.
        std: The per-channel standard deviation for normalisation.

    Returns:
        (B, 3, size, size).

    Example:
        >>> import torch
        >>> from tilefuse.views import center_view
        >>> pixels = torch.randint(256, (4, 3, 48, 64), dtype=torch.uint8)
        >>> center_view(pixels, None, 32, crop=0.875).shape
        torch.Size([4, 3, 32, 32])
    """
    check_output(size, interpolation, mean, std)
    if not 0 < crop <= 1:
        raise ValueError(f"crop must be above 0 and at most 1; got {crop}")
    check_batch(pixels, sizes)
    sizes = float_sizes(pixels, sizes)
    boxes = rescale_boxes(_center_boxes(sizes, size, crop), sizes, *pixels.shape[2:])
    return render_views(pixels, Draws.only_crop(boxes), size, interpolation, mean, std, OPTIONAL_STEPS)


def mean_and_std(images: Tensor, mean: Color = MEAN, std: Color = STD) -> tuple[Tensor, Tensor]:
    """`mean` and `std` as tensors (3, 1, 1), with the dtype and device of `images`."""
    both = to_device_of(torch.tensor([mean, std], dtype=images.dtype, device="cpu"), images)[..., None, None]
    return both[0], both[1]


def _render(views: Sequence[View], pixels: Tensor, draws: Draws, dtype: torch.dtype | None) -> Tensor:
    first = views[0]
    unused = [step for step in OPTIONAL_STEPS if not any(getattr(view, step) for view in views)]
    return render_views(pixels, draws, first.size, first.interpolation, first.mean, first.std, unused, dtype)


def _center_boxes(sizes: Tensor, size: int, crop: float) -> Tensor:
    """The boxes (B, 4), in original pixels, of `Resize(size / crop)` followed by `CenterCrop(size)`."""
    resized = (sizes * math.floor(size / crop) / sizes.amin(1, keepdim=True)).floor()
    corners = ((resized - size) / 2).round()
    return torch.cat([corners * sizes / resized, size * sizes / resized], dim=1)
