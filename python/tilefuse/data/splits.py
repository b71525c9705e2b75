"""Sorts shards into train and test splits by their names, as in train-0001.tar or data/val/0.parquet."""

import re
from collections.abc import Callable

from tilefuse.data.folders import TEST, TRAIN, VALIDATION
from tilefuse.data.images import Data, Images, log
from tilefuse.utils.printing import printable


def choose_splits(names: list[str], read: Callable[[list[str]], Images]) -> Data:
    """As for folders: the test split is "test", unless only "validation" has labels."""
    train, *held_out = ([x for x in names if _split_of(x) is split] for split in (TRAIN, TEST, VALIDATION))
    if not train or not any(held_out):
        return Data(read(names))
    if others := [name for name in names if _split_of(name) is None]:
        log.warning("leaving out %d shards of no split, such as %s", len(others), printable(others[0]))
    candidates = []
    for split in filter(None, held_out):
        try:
            candidates.append(read(split))
        except ValueError as error:  # training does not need it
            log.warning("leaving out a held-out split: %s", printable(error))
    candidates.sort(key=lambda images: images.labels is None)
    return Data(read(train), candidates[0] if candidates else None)


def _split_of(name: str) -> re.Pattern[str] | None:
    words = reversed(re.split(r"[-_./ ]", name))
    return next(
        (split for word in words for split in (TRAIN, TEST, VALIDATION) if split.fullmatch(word)), None
    )
