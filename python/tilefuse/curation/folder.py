"""Finds the near-duplicates in a folder of images, and links or copies the remaining images."""

import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from tilefuse.curation.similarity import check_threshold, near_duplicates
from tilefuse.data import Images
from tilefuse.data.folders import Files, find_splits, is_image, list_files
from tilefuse.data.pixels import pixel_count
from tilefuse.encoders.inference import accept_size
from tilefuse.encoders.sources import Source, as_encoder, load_encoder
from tilefuse.evaluation import features
from tilefuse.utils.devices import find_device


@dataclass(frozen=True)
class Curation:
    """The result of `deduplicate`. All names are paths relative to the folder.

    Attributes:
        kept: The images to keep, sorted.
        groups: Kept image -> {image dropped as its duplicate: their cosine similarity}.
        unreadable: Image that could not be read -> the reason.

    Example:
        >>> from tilefuse.curation import Curation
        >>> curation = Curation(kept=["a.jpg", "b.jpg"], groups={"a.jpg": {"a2.jpg": 0.99}}, unreadable={})
        >>> [name for group in curation.groups.values() for name in group]  # the dropped images
        ['a2.jpg']
    """

    kept: list[str]
    groups: dict[str, dict[str, float]]
    unreadable: dict[str, str]


def deduplicate(
    folder: str | os.PathLike[str],
    encoder: Source,
    *,
    threshold: float = 0.95,
    out: str | os.PathLike[str] | None = None,
    copy: bool = False,
    device: str | torch.device | None = None,
    image_size: int | None = None,
) -> Curation:
    """Finds the near-duplicate images in `folder`, which is never modified. This is `tilefuse dedup`.

    It runs `near_duplicates` on the encoder's features, so that the largest of each group of similar images
    is kept. Test and validation splits are kept whole, and training images that duplicate them are dropped.
    Deduplication is the first step of the data curation in Oquab et al., 2023, "DINOv2: Learning Robust
    Visual Features without Supervision".

    Args:
        folder: A folder of images, searched recursively.
        encoder: Any source that `tilefuse.encoders.load_encoder` takes.
        threshold: The cosine similarity at or above which two images are duplicates.
        out: A new or empty folder. It gets symlinks to the kept images, in their subfolders, and
            `duplicates.json`. With None, nothing is written.
        copy: Copy the images instead of linking them.
        device: Where to move the encoder: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`. None does not move it.
        image_size: S. Overrides the encoder's `pretrained_cfg`, and is required without it.

    Returns:
        The kept images, the duplicates of each, and the unreadable files.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from torch import nn
        >>> from tilefuse.curation import deduplicate
        >>> Path("photos").mkdir()
        >>> Image.new("RGB", (64, 64), "red").save("photos/red.png")
        >>> Image.new("RGB", (32, 32), "red").save("photos/red_small.png")
        >>> Image.new("RGB", (64, 64), "blue").save("photos/blue.png")
        >>> curation = deduplicate("photos", nn.Flatten(), image_size=8)  # raw pixels as features
        >>> curation.kept, list(curation.groups["red.png"])
        (['blue.png', 'red.png'], ['red_small.png'])
    """
    check_threshold(threshold)
    device = None if device is None else find_device(device)
    root = Path(os.path.expanduser(folder))
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder")
    target = None if out is None else _new_folder(Path(os.path.expanduser(out)), root)
    names = [name for name in list_files(root) if is_image(name)]
    if not names:
        raise ValueError(f"{root} holds no image files")
    if isinstance(encoder, nn.Module):
        model = as_encoder(encoder)
    else:
        accept_size(model := load_encoder(encoder), image_size)
    if device is not None:
        model.to(device)

    held_out = {name for split in find_splits(names)[1] for name in split}
    # Earlier images win: held-out ones first, then likely originals (larger, with shorter names).
    names.sort(key=lambda name: (name not in held_out, -pixel_count(root / name), len(name)))
    images = Images(Files(root, names))
    embeddings, read_indices = features(model, images, image_size=image_size)
    reasons = ((name, images.unreadable.get(images.name(row))) for row, name in enumerate(names))
    unreadable = {name: reason for name, reason in reasons if reason is not None}
    names = [names[row] for row in read_indices.tolist()]

    representatives, cosines = near_duplicates(
        embeddings.to(device), threshold, protected=len(held_out.intersection(names))
    )
    kept = []
    groups: dict[str, dict[str, float]] = {}
    for name, representative, cosine in sorted(
        zip(names, representatives.tolist(), cosines.tolist(), strict=True)
    ):
        if names[representative] == name:
            kept.append(name)
        else:
            groups.setdefault(names[representative], {})[name] = round(cosine, 5)
    curation = Curation(kept, dict(sorted(groups.items())), unreadable)
    if target is not None:
        _write(curation, root.resolve(), target, threshold, copy)
    return curation


def _new_folder(out: Path, root: Path) -> Path:
    target = Path(os.path.realpath(out))
    if target.is_relative_to(root.resolve()):
        raise ValueError(f"{out} is within {root}, which is never changed; choose a folder outside it")
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise ValueError(f"{out} exists and is not an empty folder; choose a new one")
    if target == Path.cwd():
        raise ValueError(f"{out} is the working folder, which cannot be replaced; choose a new one")
    parent = next(x for x in target.parents if os.path.lexists(x))
    try:
        tempfile.TemporaryDirectory(dir=parent).cleanup()
    except OSError as error:
        raise ValueError(f"cannot write {out}: {error.strerror}") from error
    return target


def _write(curation: Curation, root: Path, out: Path, threshold: float, copy: bool) -> None:
    """Writes the folder atomically: a partial one could be mistaken for a complete data set."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".dedup-", dir=out.parent) as scratch:
        staging = Path(scratch, "kept")
        for name in curation.kept:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copyfile if copy else os.symlink)(root / name, staging / name)
        report = {
            "format": 1,
            "folder": str(root),
            "threshold": threshold,
            "groups": curation.groups,
            "unreadable": curation.unreadable,
        }
        (staging / "duplicates.json").write_text(json.dumps(report, indent=1) + "\n", encoding="ascii")
        staging.rename(out)
