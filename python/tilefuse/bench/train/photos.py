"""The folder of JPEG files that every contender reads."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 500, 375  # ImageNet's commonest size
_DISTINCT = 64


def write_photos(folder: Path, count: int = _DISTINCT) -> list[Path]:
    """Writes noise with detail at every scale, which compresses and decodes much as a photograph does."""
    folder.mkdir()
    generator, paths = np.random.default_rng(0), [folder / f"{index}.jpg" for index in range(count)]
    for path in paths:
        pixels = np.full((HEIGHT, WIDTH, 3), 128, np.float32)
        for scale, contrast, channels in ((100, 0.6, 3), (25, 0.3, 3), (5, 0.25, 1), (1, 0.1, 1)):
            noise = generator.integers(256, size=(HEIGHT // scale, WIDTH // scale, channels), dtype=np.uint8)
            layer = Image.fromarray(noise.squeeze()).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
            pixels += contrast * (np.atleast_3d(np.asarray(layer, np.float32)) - 128)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def find_photos(folder: Path, limit: int) -> list[Path]:
    """Up to `limit` JPEG files, spread over `folder`. Each is decoded: one bad file would stop lightly."""
    if not folder.is_dir():
        raise ValueError(f"the data must be a folder of JPEG files, and {folder} is not a folder")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".jpg", ".jpeg") and not path.name.startswith(".")
    )
    if not paths:
        raise ValueError(f"{folder} has no .jpg or .jpeg files")
    paths = paths[:: max(len(paths) // limit, 1)][:limit]
    for path in paths:
        try:
            with Image.open(path) as image:
                image.draft("RGB", (1, 1))
                image.load()
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error
    return paths


def link_photos(paths: list[Path], folder: Path, count: int) -> None:
    """Fills a new folder with `count` links, going round `paths` as often as that takes."""
    folder.mkdir()
    for index, path in zip(range(count), itertools.cycle(paths)):
        (folder / f"{index:05}.jpg").symlink_to(path.resolve())
