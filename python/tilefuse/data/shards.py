"""Tar shards in WebDataset's layout. They are indexed once, and each image is then read at its offset."""

import array
import itertools
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from tilefuse.data.folders import is_image
from tilefuse.data.images import Images, Streamed, UnreadableError, log
from tilefuse.data.pixels import decode, error_text
from tilefuse.utils.printing import printable

_Sample = tuple[str, int, int, int | None]  # the image's name, offset and length, and the class


class Shards(Streamed):
    """`names` are the shards' paths relative to `root`."""

    def __init__(self, root: Path, names: list[str]) -> None:
        super().__init__()
        self.given, self.root, self.shards = str(root), str(root.absolute()), names
        self.members: list[str] = []
        places, labels = array.array("q"), []
        for number, name in enumerate(names):
            try:
                samples = _index(root / name)
            except (OSError, tarfile.TarError, ValueError) as error:
                self.skip_named(str(root / name), f"a damaged shard: {error_text(error)}")
                continue
            if not samples and len(names) > 1:
                log.warning("the shard %s holds no images", printable(root / name))
            for member, offset, length, label in samples:
                self.members.append(member)
                places.extend((number, offset, length))
                labels.append(label)
        self.places = np.array(places).reshape(-1, 3)
        if labels and None not in labels:
            self._labels = torch.tensor(labels)

    def __len__(self) -> int:
        return len(self.members)

    def name(self, row: int) -> str:
        return os.path.join(self.given, self.short_name(row))

    def short_name(self, row: int) -> str:
        return f"{self.shards[self.places[row, 0]]}/{self.members[row]}"

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        shard, offset, length = self.places[row].tolist()
        try:
            with open(os.path.join(self.root, self.shards[shard]), "rb", buffering=0) as file:
                content = os.pread(file.fileno(), length, offset)
        except OSError as error:
            raise UnreadableError(error_text(error)) from error
        return decode(content, side, square=self.square)

    def signature(self) -> bytes:
        return os.fsencode("\0".join(self.members)) + self.places[:, 2].tobytes()


def open_shards(root: Path, names: list[str]) -> Images:
    shards = Shards(root, names)
    if not len(shards):
        where = root / names[0] if len(names) == 1 else root
        if shards.unreadable:
            name, reason = next(iter(shards.unreadable.items()))
            raise ValueError(f"{where} has no shard that can be read; {name} is {reason}")
        raise ValueError(f"{where} is an archive with no images; unpack it and give the folder")
    return Images(shards)


def _index(path: Path) -> list[_Sample]:
    with open(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        members = [x for x in archive if x.isfile() and not x.issparse() and _is_visible(x.name)]
        # tarfile stops without an error at a broken header, or where the file ends between two members.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError(f"it breaks off at byte {archive.offset:,}")
        return list(_samples(archive, members))


def _samples(archive: tarfile.TarFile, members: list[tarfile.TarInfo]) -> Iterator[_Sample]:
    """A sample is the files whose names agree up to the first dot. Beside x.jpg, x.mask.png is no image."""
    for key, group in itertools.groupby(sorted(members, key=_key), _key):
        files = {x.name[len(key) :].lower(): x for x in group}  # by suffix
        images = sorted((x for x in files if is_image(x)), key=lambda x: (not x.startswith(".jp"), x))
        label = None
        if ".cls" in files and (text := archive.extractfile(files[".cls"])):
            label = int(word) if (word := text.read(32).strip()).isdigit() and len(word) < 10 else None
        for suffix in [x for x in images if x.count(".") == 1][:1] or images:
            member = files[suffix]
            yield member.name.removeprefix("./"), member.offset_data, member.size, label


def _key(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _is_visible(name: str) -> bool:
    """macOS adds a hidden ._ file for each file that it archives."""
    return not name.rpartition("/")[2].startswith(".")
