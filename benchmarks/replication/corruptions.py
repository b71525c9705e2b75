"""Corrupted test images: CIFAR-10-C's own files, or a stand-in made here."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

SEVERITIES = 5
# CIFAR-10-C's mean is over these. Its other four files are meant for validation.
BENCHMARK = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
# CIFAR-10-C's sigmas by severity: noise on a [0, 1] pixel scale, and blur in pixels.
NOISE = (0.04, 0.06, 0.08, 0.09, 0.10)
BLUR = (0.4, 0.6, 0.7, 0.8, 1.0)

# A corruption's name, uint8 pixels (N, H, W, 3) at one severity, and their labels. The mildest comes first.
Corrupted = Iterator[tuple[str, np.ndarray, np.ndarray]]


def noise_and_blur(pixels: np.ndarray, labels: np.ndarray) -> Corrupted:
    generator = np.random.default_rng(0)
    for deviation in NOISE:
        yield "gaussian_noise", _to_uint8(pixels + generator.normal(0, 255 * deviation, pixels.shape)), labels
    for deviation in BLUR:
        blurred = gaussian_filter(pixels.astype(float), deviation, mode="nearest", axes=(1, 2))
        yield "gaussian_blur", _to_uint8(blurred), labels


def _to_uint8(pixels: np.ndarray) -> np.ndarray:
    return pixels.clip(0, 255).round().astype(np.uint8)


def official(folder: Path) -> Corrupted:
    """Yields the benchmark's corruptions that are in `folder`. All files are validated first."""
    labels = _load(folder / "labels.npy")
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or len(labels) % SEVERITIES:
        raise ValueError(
            f"{folder / 'labels.npy'} must hold a class number for each image of {SEVERITIES} equal "
            f"severities; it holds {labels.dtype} {labels.shape}"
        )
    files = {name: _load(file) for name in BENCHMARK if (file := folder / f"{name}.npy").exists()}
    if not files:
        raise ValueError(f"{folder} holds none of CIFAR-10-C's corruptions, such as {BENCHMARK[0]}.npy")
    for name, pixels in files.items():
        if pixels.dtype != np.uint8 or pixels.shape != (len(labels), 32, 32, 3):
            raise ValueError(
                f"{folder / name}.npy must hold uint8 {(len(labels), 32, 32, 3)}, an image for each label; "
                f"it holds {pixels.dtype} {pixels.shape}"
            )
    return (
        (name, np.array(images), split_labels.astype(np.int64))
        for name, pixels in files.items()
        for images, split_labels in zip(
            np.split(pixels, SEVERITIES), np.split(labels, SEVERITIES), strict=True
        )
    )


def _load(file: Path) -> np.ndarray:
    try:
        return np.load(file, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{file} is truncated, or not a NumPy array: {error}") from error
