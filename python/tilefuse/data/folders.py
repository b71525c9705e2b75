"""Folders of image files, with classes and train/test splits taken from the subfolders."""

import collections
import os
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tilefuse.data.images import Data, Images, Streamed, evenly_spaced, log
from tilefuse.data.pixels import decode
from tilefuse.utils.printing import printable

# JPEG XL needs a Pillow plugin. Listing it gets such files reported as unreadable, not ignored.
_EXTENSIONS = re.compile(
    r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[bgpn]m|jp2|tga|hei[cf]|jxl)\Z", re.IGNORECASE
)
_IGNORED = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_SPLIT_PATTERN = r"(.+[-_ ])?({})([-_ ]?(set|data|images|\d+))?"
TRAIN, TEST, VALIDATION = (
    re.compile(_SPLIT_PATTERN.format(names), re.IGNORECASE)
    for names in ("train|training", "test|testing", "val|valid|validation")
)


class Files(Streamed):
    """Image files. `names` are relative to `root`, with forward slashes."""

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

    def short_name(self, row: int) -> str:
        return self.names[row]

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        return decode(os.path.join(self.root, self.names[row]), side, square=self.square)

    def stamp(self, row: int) -> tuple[int, ...]:
        """Numbers that change when a sample's files do. Copying can preserve mtime, but not ctime."""
        try:
            status = os.stat(os.path.join(self.root, self.names[row]))
        except OSError:  # `read` reports it
            return ()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def cache_key(self, rows: list[int]) -> tuple[object, ...]:
        """All that decides the pixels of these rows, besides the side and the files' contents."""
        return os.path.realpath(self.root), [self.names[row] for row in rows], self.square

    def signature(self) -> bytes:
        paths = (os.path.join(self.root, self.names[row]) for row in evenly_spaced(len(self), 1024))
        lengths = [os.path.getsize(path) if os.path.exists(path) else -1 for path in paths]
        # Dropping the common folders gives the same signature when a parent folder is opened.
        prefix_length = len(_common_folders(self.names))
        return os.fsencode("\0".join([*(name[prefix_length:] for name in self.names), str(lengths)]))


def is_image(name: str) -> bool:
    return _EXTENSIONS.search(name) is not None


def list_files(root: Path) -> list[str]:
    """The sorted relative paths of all non-hidden files under `root`.

    Symlinks are followed, and a folder that is reachable by several paths is listed once.
    """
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
            if entry.name.startswith(".") or entry.name in _IGNORED:
                continue
            is_link = entry.is_symlink()
            if os.path.isdir(entry) if is_link else entry.is_dir():
                target = Path(entry).resolve()
                if (
                    not (is_link and (target in folder.parents or _is_listed(target, top)))
                    and target not in seen
                ):
                    seen.add(target)
                    pending.append((f"{prefix}{entry.name}/", target))
            # Broken links are kept, to be reported as unreadable. Reading a FIFO would block.
            elif (os.path.isfile(entry) or not os.path.exists(entry)) if is_link else entry.is_file():
                names.append(prefix + entry.name)
    return sorted(names)


def _is_run(names: set[str]) -> bool:
    """Whether a folder with these entries is a training run, whose figures must not be read as data."""
    return "run.json" in names and not names.isdisjoint((".lock", "checkpoint.safetensors"))


def _is_listed(folder: Path, top: Path) -> bool:
    """Whether the walk from `top` reaches `folder` without following a link."""
    return folder.is_relative_to(top) and not any(x.startswith(".") for x in folder.relative_to(top).parts)


def find_splits(names: list[str]) -> tuple[list[str], list[list[str]]]:
    """Returns the training images and the held-out splits, test before validation.

    A folder named "train" with no test or validation sibling is a class (the vehicle), not a split.
    """
    prefix_length = len(_common_folders(names))
    folders = collections.defaultdict(list)
    for name in names:
        folder, slash, _ = name[prefix_length:].partition("/")
        if slash:
            folders[folder].append(name)
    held_out = [x for pattern in (TEST, VALIDATION) for x in folders if pattern.fullmatch(x)]
    train = [x for x in folders if TRAIN.fullmatch(x) and x not in held_out]
    if len(train) == 1 and held_out:
        return folders[train[0]], [folders[x] for x in held_out]
    return names, []


def open_folder(root: Path, names: list[str]) -> Data:
    train, held_out = find_splits(names)
    if others := sorted(set(names).difference(train, *held_out)):
        first = printable(root / others[0])
        log.warning(
            "leaving out %d images outside the train and test folders, such as %s", len(others), first
        )

    train_classes = _classes(root, train, _common_folders(train))
    known = set(train_classes or ())
    # Public test splits often have no labels. The validation split is used then.
    candidates = [
        (split, _classes(root, split, _common_folders(split, known)) if known else None) for split in held_out
    ]
    labelled = [(split, found) for split, found in candidates if found and not known.isdisjoint(found)]
    test, test_classes = labelled[0] if labelled else (held_out[0] if held_out else [], None)
    class_ids = {name: class_id for class_id, name in enumerate(sorted(known.union(test_classes or ())))}

    def images(split: list[str], classes: list[str] | None) -> Images:
        if classes is None:
            return Images(Files(root, split))
        return Images(Files(root, split, torch.tensor([class_ids[x] for x in classes]), list(class_ids)))

    return Data(images(train, train_classes), images(test, test_classes) if test else None)


def _common_folders(names: list[str], classes: set[str] | None = None) -> str:
    """The leading folders that all `names` have in common, stopping before any in `classes`."""
    prefix = ""
    # The common prefix of min(names) and max(names) is common to all.
    for folder, other in zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False):
        if folder != other or (classes and folder in classes):
            break
        prefix += folder + "/"
    return prefix


def _classes(root: Path, names: list[str], prefix: str) -> list[str] | None:
    """Each image's class: its first folder after `prefix`. None if any image is in no such folder."""
    pieces = [name[len(prefix) :].partition("/") for name in names]
    loose = [first for first, slash, _ in pieces if not slash]
    if 0 < len(loose) < len(names):
        first = printable(root / prefix / loose[0])
        log.warning("no labels: %d images lie beside the class folders, such as %s", len(loose), first)
    return None if loose else [first for first, _, _ in pieces]
