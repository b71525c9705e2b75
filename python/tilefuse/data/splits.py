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
    candidates = [read(split) for split in held_out if split]
    return Data(read(train), next((x for x in candidates if x.labels is not None), candidates[0]))


def _split_of(name: str) -> re.Pattern[str] | None:
    words = reversed(re.split(r"[-_./ ]", name))
    return next(
        (split for word in words for split in (TRAIN, TEST, VALIDATION) if split.fullmatch(word)), None
    )
