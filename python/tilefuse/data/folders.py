"""Folders of image files, with their classes and their train and test parts."""

import collections
import os
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tilefuse.data.images import Data, Images, Streamed, log, spread
from tilefuse.data.pixels import decode
from tilefuse.utils.printing import printable

# HEIC and JPEG XL need a Pillow plugin. They are listed so that without one they are named, and not missed.
_EXTENSIONS = re.compile(
    r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[bgpn]m|jp2|tga|hei[cf]|jxl)\Z", re.IGNORECASE
)
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_PART = r"(.+[-_ ])?({})([-_ ]?(set|data|images|\d+))?"
_TRAIN, _TEST, _VALIDATION = (
    re.compile(_PART.format(names), re.IGNORECASE)
    for names in ("train|training", "test|testing", "val|valid|validation")
)


class Files(Streamed):
    """`names` are paths from `root`, with forward slashes."""

    def __init__(
        self, root: Path, names: list[str], labels: Tensor | None = None, classes: list[str] | None = None
    ) -> None:
        super().__init__(labels, classes)
        self.given = str(root)
        self.root = str(root.absolute())
        self.names = names

    def __len__(self) -> int:
        return len(self.names)

    def name(self, row: int) -> str:
        return os.path.join(self.given, self.names[row])

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        return decode(os.path.join(self.root, self.names[row]), side, square=self.square)

    def signature(self) -> bytes:
        paths = (os.path.join(self.root, self.names[row]) for row in spread(len(self), 1024))
        lengths = [os.path.getsize(path) if os.path.exists(path) else -1 for path in paths]
        shared = len(_wrapper(self.names))  # the same from an outer folder
        return os.fsencode("\0".join([*(name[shared:] for name in self.names), str(lengths)]))


def is_image(name: str) -> bool:
    return _EXTENSIONS.search(name) is not None


def list_files(root: Path) -> list[str]:
    """Every file under `root` that is not hidden, sorted. A folder that several links lead to counts once."""
    names = []
    top = root.resolve()
    seen = {top, *top.parents}
    pending = collections.deque([("", top)])
    while pending:
        prefix, folder = pending.popleft()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise
            log.warning("skipping the folder %s: %s", printable(root / prefix), error.strerror)
            continue
        if prefix and _is_run({entry.name for entry in entries}):
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _CLUTTER:
                continue
            link = entry.is_symlink()
            if os.path.isdir(entry) if link else entry.is_dir():
                target = Path(entry).resolve()
                if (
                    not (link and (target in folder.parents or _is_listed(target, top)))
                    and target not in seen
                ):
                    seen.add(target)
                    pending.append((f"{prefix}{entry.name}/", target))
            # A broken link stays, to be named as unreadable. A pipe would block its reader.
            elif (os.path.isfile(entry) or not os.path.exists(entry)) if link else entry.is_file():
                names.append(prefix + entry.name)
    return sorted(names)


def _is_run(names: set[str]) -> bool:
    """A training run may lie within its own data, and its pictures are no part of that."""
    return "run.json" in names and not names.isdisjoint((".lock", "checkpoint.safetensors"))


def _is_listed(folder: Path, top: Path) -> bool:
    """Whether the walk reaches `folder` by its own name."""
    return folder.is_relative_to(top) and not any(x.startswith(".") for x in folder.relative_to(top).parts)


def split_parts(names: list[str]) -> tuple[list[str], list[list[str]]]:
    """The training images, and the held-out parts with the test ones first.

    A folder named train with no such part beside it is a class, as among vehicles.
    """
    shared = len(_wrapper(names))
    folders = collections.defaultdict(list)
    for name in names:
        folder, slash, _ = name[shared:].partition("/")
        if slash:
            folders[folder].append(name)
    held_out = [x for pattern in (_TEST, _VALIDATION) for x in folders if pattern.fullmatch(x)]
    train = [x for x in folders if _TRAIN.fullmatch(x) and x not in held_out]
    if len(train) == 1 and held_out:
        return folders[train[0]], [folders[x] for x in held_out]
    return names, []


def open_folder(root: Path, names: list[str]) -> Data:
    train, held_out = split_parts(names)
    if others := sorted(set(names).difference(train, *held_out)):
        first = printable(root / others[0])
        log.warning(
            "leaving out %d images outside the train and test folders, such as %s", len(others), first
        )

    train_classes = _classes(root, train, _wrapper(train))
    known = set(train_classes or ())
    # Published test parts often lack labels, and then the validation part serves.
    candidates = [(part, _classes(root, part, _wrapper(part, known)) if known else None) for part in held_out]
    labelled = [(part, found) for part, found in candidates if found and not known.isdisjoint(found)]
    test, test_classes = labelled[0] if labelled else (held_out[0] if held_out else [], None)
    numbers = {name: number for number, name in enumerate(sorted(known.union(test_classes or ())))}

    def images(part: list[str], classes: list[str] | None) -> Images:
        if classes is None:
            return Images(Files(root, part))
        return Images(Files(root, part, torch.tensor([numbers[x] for x in classes]), list(numbers)))

    return Data(images(train, train_classes), images(test, test_classes) if test else None)


def _wrapper(names: list[str], classes: set[str] | None = None) -> str:
    """The folders that lead to all the images, as unpacking an archive leaves them, short of any class."""
    wrapper = ""
    # What the first and the last name share, all share.
    for folder, other in zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False):
        if folder != other or (classes and folder in classes):
            break
        wrapper += folder + "/"
    return wrapper


def _classes(root: Path, names: list[str], wrapper: str) -> list[str] | None:
    """The first folder of each image, if all are in one."""
    pieces = [name[len(wrapper) :].partition("/") for name in names]
    loose = [first for first, slash, _ in pieces if not slash]
    if 0 < len(loose) < len(names):
        first = printable(root / wrapper / loose[0])
        log.warning("no labels: %d images lie beside the class folders, such as %s", len(loose), first)
    return None if loose else [first for first, _, _ in pieces]
