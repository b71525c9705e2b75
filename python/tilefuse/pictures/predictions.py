"""Evaluation images with their ground-truth masks or boxes, and each encoder's predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image
from pycocotools import mask as rle

from tilefuse.data.annotations import VOID, AnnotatedImage
from tilefuse.pictures.labels import drawable_names

_INCHES, _PIXELS = 2.6, 400  # each image's width
_MIN_SCORE, _MAX_BOXES = 0.5, 20
_MAX_LEGEND_ENTRIES = 20
_COLORS = colormaps["tab20"]([*range(2, 20, 2), 0, *range(1, 20, 2)])[:, :3]


def predictions_figure(
    samples: list[AnnotatedImage], found: dict[str, list[Any]], classes: list[str]
) -> Figure:
    """Draws a row for each image. `found[encoder][i]` is `Task.predict`'s output for `samples[i]`."""
    masks = samples[0].mask is not None
    names, font_options = drawable_names(classes)
    heights = [min(sample.size[0] / sample.size[1], 1.5) for sample in samples]
    figure = Figure(figsize=(_INCHES * (1 + len(found)), 0.8 + _INCHES * sum(heights)), layout="constrained")
    grid = figure.subplots(len(samples), 1 + len(found), squeeze=False, height_ratios=heights)
    drawn_classes: set[int] = set()
    for index, (sample, row) in enumerate(zip(samples, grid, strict=True)):
        picture = sample.load_image((_PIXELS, _PIXELS))
        picture.thumbnail((_PIXELS, _PIXELS))
        for axes in row:
            axes.imshow(picture, extent=(0, sample.size[1], sample.size[0], 0))
            axes.set_axis_off()
            axes.autoscale(False)
        predicted = [outputs[index] for outputs in found.values()]
        if sample.instances is not None:
            numbers = [1 + classes.index(box.name) for box in sample.boxes]
            _draw_instances(
                row[0], list(zip(sample.instances(), numbers, strict=True)), sample.size, picture.size
            )
            for axes, (rows, runs) in zip(row[1:], predicted, strict=True):
                confident = [
                    (rle.decode(x) > 0, int(y[4]))
                    for x, y in zip(runs, rows, strict=True)
                    if y[5] >= _MIN_SCORE
                ]
                _draw_instances(axes, confident, sample.size, picture.size)
            predicted = [rows for rows, _ in predicted]
        predicted = [x.numpy() for x in predicted]
        if sample.mask is not None:
            for axes, mask in zip(row, [sample.mask(), *predicted], strict=True):
                drawn_classes |= _draw_mask(axes, mask, picture.size)
            continue
        for box in sample.boxes:
            number = 1 + classes.index(box.name)
            _draw_box(
                row[0], box.corners, number, names[number - 1], box.crowd or box.difficult, font_options
            )
        for axes, boxes in zip(row[1:], predicted, strict=True):
            for rank, (*corners, label, score) in enumerate(boxes[:_MAX_BOXES].tolist()):
                if score >= _MIN_SCORE or rank == 0:
                    text = f"{names[int(label) - 1]} {score:.2f}"
                    _draw_box(axes, corners, int(label), text, score < _MIN_SCORE, font_options)
    for axes, title in zip(grid[0], ["truth", *found], strict=True):
        axes.set_title(title, fontsize=11)

    if not masks:
        caption = f"Dashed: an object that is not scored, or the best box where none reaches {_MIN_SCORE}"
        figure.supxlabel(caption, fontsize=8, color="#6b7078")
    elif listed := sorted(drawn_classes)[:_MAX_LEGEND_ENTRIES]:
        handles = [Patch(color=tuple(_color(x)), label=names[x]) for x in listed]
        legend = figure.legend(
            handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9
        )
        for entry in legend.get_texts():
            entry.set(**font_options)
    return figure


def _color(number: int | np.ndarray) -> np.ndarray:
    return _COLORS[(number - 1) % len(_COLORS)]


def _draw_mask(axes: Axes, mask: np.ndarray, size: tuple[int, int]) -> set[int]:
    """Overlays a mask, with ignored pixels white and the background dimmed. Returns the classes drawn."""
    small = np.asarray(Image.fromarray(mask.astype(np.int32)).resize(size, Image.Resampling.NEAREST))
    colors = np.dstack([_color(small), np.full(small.shape, 0.6)])
    colors[small == 0], colors[small == VOID] = (0, 0, 0, 0.3), (1, 1, 1, 0.7)
    axes.imshow(colors, extent=(0, mask.shape[1], mask.shape[0], 0), interpolation="nearest")
    return set(np.unique(small[small > 0]).tolist())


def _draw_instances(
    axes: Axes, objects: list[tuple[np.ndarray, int]], shape: tuple[int, int], size: tuple[int, int]
) -> None:
    """Paints each mask in its class's colour. The boxes tell the objects apart."""
    class_ids = np.zeros(shape, np.int32)
    for mask, number in reversed(objects):
        class_ids[mask] = number
    _draw_mask(axes, class_ids, size)


def _draw_box(
    axes: Axes, corners: Sequence[float], number: int, label: str, dashed: bool, font_options: dict[str, Any]
) -> None:
    left, top, right, bottom = corners
    color = _color(number)
    frame = Rectangle((left, top), right - left, bottom - top, fill=False, color=color, linewidth=1.4)
    frame.set_linestyle("--" if dashed else "-")
    axes.add_patch(frame)
    background = {"facecolor": color, "edgecolor": "none", "pad": 1}
    axes.text(left, top, label, fontsize=6.5, va="top", bbox=background, clip_on=True, **font_options)
