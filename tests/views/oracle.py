"""torchvision, applied one view at a time."""

import math

import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

JITTERS = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue


def torchvision_views(pixels, draws, view):
    """In float64, except for the hue shift, which torchvision computes in float32."""
    images = pixels.cpu().double() / (255 if pixels.dtype == torch.uint8 else 1)
    rows = zip(*(field.tolist() for field in draws), strict=True)
    return torch.stack([one_view(images[n % len(images)], view, *row) for n, row in enumerate(rows)])


def one_view(image, view, box, flip, factors, order, grey, sigma, solarize):
    mode = InterpolationMode(view.interpolation)
    image = F.resized_crop(image, *map(int, box), [view.size] * 2, mode, antialias=True).clamp(0, 1)
    if flip:
        image = F.horizontal_flip(image)
    for kind in order:
        image = JITTERS[kind](image, factors[kind])
    if grey:
        image = F.rgb_to_grayscale(image, 3)
    if sigma:
        image = F.gaussian_blur(image, 2 * min(math.ceil(3 * sigma), view.size - 1) + 1, sigma)
    if solarize:
        image = F.solarize(image, 0.5)
    return F.normalize(image, view.mean, view.std)
