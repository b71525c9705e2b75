"""Finds the near-duplicates in a folder of images, and links or copies the rest."""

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
from tilefuse.data.folders import Files, is_image, list_files, split_parts
from tilefuse.data.pixels import area
from tilefuse.encoders import load_encoder
from tilefuse.evaluation import features
from tilefuse.utils.devices import find_device


@dataclass(frozen=True)
class Curation:
    """Every name is a path from the folder."""

    kept: list[str]
    groups: dict[str, dict[str, float]]  # a kept image -> the images dropped for it -> their cosines
    unreadable: dict[str, str]  # name -> reason


def deduplicate(
    folder: str | os.PathLike[str],
    encoder: nn.Module | str | os.PathLike[str],
    *,
    threshold: float = 0.95,
    out: str | os.PathLike[str] | None = None,
    copy: bool = False,
    device: str | torch.device | None = None,
    image_size: int | None = None,
) -> Curation:
    """Finds the near-duplicates in `folder`, and changes nothing there.

    Of like images, the one with the most pixels stays. Test and validation parts stay whole, and training
    images that repeat one of theirs are dropped.

    Args:
        encoder: a run folder, an encoder folder, a timm name, or a module.
        threshold: the cosine from which two images count as the same.
        out: a new or empty folder, for links to the kept images in their subfolders, and duplicates.json.
        copy: copies in place of links.
        device: where to move the encoder: "auto", "cpu", "cuda" or "cuda:N". None leaves it where it is.
        image_size: the encoder's input size, in place of that in its `pretrained_cfg`.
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
    model = encoder if isinstance(encoder, nn.Module) else load_encoder(encoder)
    if device is not None:
        model.to(device)

    held_out = {name for part in split_parts(names)[1] for name in part}
    # Copies tend to be smaller, and to have longer names, than their original.
    names.sort(key=lambda name: (name not in held_out, -area(root / name), len(name)))
    images = Images(Files(root, names))
    rows, read = features(model, images, image_size=image_size)
    reasons = ((name, images.unreadable.get(images.name(row))) for row, name in enumerate(names))
    unreadable = {name: reason for name, reason in reasons if reason is not None}
    names = [names[row] for row in read.tolist()]

    keepers, cosines = near_duplicates(
        rows.to(device), threshold, protected=len(held_out.intersection(names))
    )
    kept = []
    groups: dict[str, dict[str, float]] = {}
    for name, keeper, cosine in sorted(zip(names, keepers.tolist(), cosines.tolist(), strict=True)):
        if names[keeper] == name:
            kept.append(name)
        else:
            groups.setdefault(names[keeper], {})[name] = round(cosine, 5)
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
    """The folder appears whole or not at all: part of one would pass for a data set."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".dedup-", dir=out.parent) as scratch:
        draft = Path(scratch, "kept")
        for name in curation.kept:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copyfile if copy else os.symlink)(root / name, draft / name)
        report = {
            "format": 1,
            "folder": str(root),
            "threshold": threshold,
            "groups": curation.groups,
            "unreadable": curation.unreadable,
        }
        (draft / "duplicates.json").write_text(json.dumps(report, indent=1) + "\n", encoding="ascii")
        draft.rename(out)
