"""SST-5 and Yelp Full: texts, with labels from 0 to 4."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

CLASSES = 5
_YELP_DEV_FRACTION = 0.05


class Reviews(NamedTuple):
    texts: list[str]
    labels: np.ndarray

    def subset(self, rows: np.ndarray) -> "Reviews":
        return Reviews([self.texts[row] for row in rows], self.labels[rows])


def read_sst5(folder: Path) -> dict[str, Reviews]:
    return {split: read_sst5_file(folder / f"{split}.tsv") for split in ("train", "dev", "test")}


def read_yelp(folder: Path) -> dict[str, Reviews]:
    """Yelp Full has no dev set, so a fixed random 5% of its training set is used as one."""
    train, test = (read_yelp_file(folder / f"{split}.csv") for split in ("train", "test"))
    order = np.random.default_rng(0).permutation(len(train.texts))
    n_dev = max(1, round(_YELP_DEV_FRACTION * len(order)))
    return {"train": train.subset(order[n_dev:]), "dev": train.subset(order[:n_dev]), "test": test}


def read_sst5_file(file: Path) -> Reviews:
    return _read(file, 0, "a label from 0 to 4, a tab and a text", "\t")


def read_yelp_file(file: Path) -> Reviews:
    texts, labels = _read(file, 1, "stars from 1 to 5, a comma and a quoted text", ",")
    return Reviews([text.replace("\\n", "\n").replace('\\"', '"') for text in texts], labels)


def _read(file: Path, lowest: int, form: str, delimiter: str) -> Reviews:
    numbers = {str(lowest + label): label for label in range(CLASSES)}
    texts, labels = [], []
    with file.open(encoding="utf-8-sig", newline="") as stream:
        rows = csv.reader(stream, delimiter=delimiter, strict=True)
        try:
            for row in rows:
                cells = [cell.strip() for cell in row]
                if not any(cells):
                    continue
                if cells[0] not in numbers or len(cells) < 2 or not cells[1] or any(cells[2:]):
                    raise csv.Error(f"it has {str(row)[:80]}")
                labels.append(numbers[cells[0]])
                texts.append(cells[1])
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from error
        except csv.Error as error:
            raise ValueError(
                f"{file}, line {rows.line_num}: each line must be {form}, with no header; {error}"
            ) from error
    if not texts:
        raise ValueError(f"{file} is empty")
    return Reviews(texts, np.array(labels))
