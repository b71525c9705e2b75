"""A map-style torch Dataset as a source of images."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tilefuse.data.images import Streamed, UnreadableError, evenly_spaced
from tilefuse.data.pixels import error_text, resize_to_square, to_uint8_nchw
from tilefuse.data.streaming import preserve_rng_state, seed_global_rngs

IMAGE_KEYS = ("image", "img", "pixel_values", "x")
LABEL_KEYS = ("label", "labels", "target", "fine_label", "y")
_FILE_ERRORS = (OSError, SyntaxError, Image.DecompressionBombError)  # Pillow raises SyntaxError too


def as_array(values: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return values


class DatasetItems(Streamed):
    draws_random_numbers = True

    def __init__(self, dataset: Any) -> None:
        classes = getattr(dataset, "classes", None)
        named = isinstance(classes, list | tuple) and getattr(dataset, "target_transform", None) is None
        super().__init__(classes=[str(name) for name in classes or ()] if named else None)
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, row: int) -> str:
        return f"item {row}"

    def read(self, row: int, side: int) -> tuple[np.ndarray, tuple[int, int]]:
        try:
            return resize_to_square(_to_pil(_image_and_label(self.dataset[row])[0]), side, square=self.square)
        except _FILE_ERRORS as error:
            file = getattr(error, "filename", None)
            raise UnreadableError(f"{file}: {error_text(error)}" if file else error_text(error)) from error
        except ValueError as error:
            raise ValueError(f"item {row} of the Dataset: {error}") from error

    def signature(self) -> bytes:
        parts = [str(len(self)).encode()]
        with preserve_rng_state():
            for row in evenly_spaced(len(self), 16):
                seed_global_rngs(row)
                try:
                    parts.append(self.read(row, 8)[0].tobytes())
                except UnreadableError:
                    parts.append(b"unreadable")
        return b"".join(parts)

    def labels(self) -> Tensor | None:
        return self._found_labels

    def labels_at(self, rows: Tensor) -> Tensor | None:
        with preserve_rng_state():
            if None in self._labels_at(rows[:1].tolist()).values():
                return None
            return self._label_tensor(rows.tolist())

    @functools.cached_property
    def _found_labels(self) -> Tensor | None:
        """Uses `dataset.targets` if it matches a sample of the items, and otherwise reads every item."""
        with preserve_rng_state():
            sample = self._labels_at(evenly_spaced(len(self), 16))
            if None in sample.values():
                return None
            targets = getattr(self.dataset, "targets", None)
            if isinstance(targets, list | np.ndarray | Tensor) and len(targets) == len(self):
                target_ids = [_class_id(target) for target in targets]
                transformed = getattr(self.dataset, "target_transform", None) is not None
                if (
                    not transformed
                    and None not in target_ids
                    and all(target_ids[x] == sample[x] for x in sample)
                ):
                    return torch.tensor(target_ids)
            return self._label_tensor(list(range(len(self))))

    def _label_tensor(self, rows: list[int]) -> Tensor | None:
        found = self._labels_at(rows)
        # Unreadable items never reach a batch, so their placeholder label 0 is never used.
        return None if None in found.values() else torch.tensor([found.get(x, 0) for x in rows])

    def _labels_at(self, rows: list[int]) -> dict[int, int | None]:
        labels = {}
        for row in rows:
            try:
                labels[row] = _class_id(_image_and_label(self.dataset[row])[1])
            except _FILE_ERRORS as error:
                self.skip(row, error_text(error))
        return labels


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image, label = (next((item[x] for x in keys if x in item), None) for keys in (IMAGE_KEYS, LABEL_KEYS))
        if image is None:
            raise ValueError(f"it has the keys {list(item)}, and none of {list(IMAGE_KEYS)}")
        return image, label
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _class_id(label: Any) -> int | None:
    if isinstance(label, Tensor | np.ndarray | np.generic) and label.reshape(-1).shape == (1,):
        label = label.item()
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return operator.index(label) if isinstance(label, int) and label >= 0 else None


def _to_pil(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, Tensor | np.ndarray):
        raise ValueError(f"an image must be a PIL image, an array or a tensor; got {type(image).__name__}")
    pixels = to_uint8_nchw(as_array(image)[None], one_image=True)[0]
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
