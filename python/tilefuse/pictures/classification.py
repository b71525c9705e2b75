"""Image grids in which a pretext classifier's predictions are marked right or wrong."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from tilefuse.pictures.grid import denormalize, image_grid

RIGHT, WRONG = "#00694b", "#b3261e"
_ARROWS = "↖↑↗←→↙↓↘"


def marked_grid(
    title: str, columns: dict[str, Tensor], marks: Mapping[str, Sequence[tuple[str, bool]]]
) -> Figure:
    """An `image_grid` with labels. `marks[column]` holds a (text, is_correct) pair for each row."""
    figure = image_grid(title, columns)
    rows = len(figure.axes) // len(columns)
    for name, column in marks.items():
        cells = figure.axes[list(columns).index(name) * rows :]
        for axes, (prediction, correct) in zip(cells, column, strict=False):
            label = {"facecolor": RIGHT if correct else WRONG, "linewidth": 0, "pad": 1.5}
            text = f"{'✓' if correct else '✗'} {prediction}"
            axes.text(0.03, 0.03, text, color="white", size=7, bbox=label, transform=axes.transAxes)
    return figure


def context_figure(images: Tensor, pairs: Tensor, corners: Tensor, probs: Tensor, labels: Tensor) -> Figure:
    """Patch pairs (B, 2, 3, P, P), their corners (B, 2, 2), and each direction's probability (B, 8)."""
    compass = torch.cat([probs[:, :4], probs.new_full((len(probs), 1), torch.nan), probs[:, 4:]], 1)
    columns = {
        "image": denormalize(images),
        "centre (white)": denormalize(pairs[:, 0]),
        "neighbour (yellow)": denormalize(pairs[:, 1]),
        "guess": compass.view(-1, 3, 3),
    }
    classes = zip(probs.argmax(1).tolist(), labels.tolist(), strict=True)
    marks = {"guess": [(_ARROWS[predicted], predicted == true) for predicted, true in classes]}
    figure, side = marked_grid("Where the network puts the neighbour", columns, marks), pairs.shape[-1]
    for axes, pair in zip(figure.axes, corners.tolist(), strict=False):
        for (top, left), color in zip(pair, ("white", "yellow"), strict=True):
            axes.add_patch(Rectangle((left - 0.5, top - 0.5), side, side, fill=False, color=color))
    return figure


def jigsaw_figure(windows: Tensor, tiles: Tensor, inputs: Tensor, predicted: Tensor, true: Tensor) -> Figure:
    """Shows puzzles and the network's solutions.

    `tiles` and `inputs` (B, 9, 3, T, T) are the shuffled tiles before and after standardisation. `predicted`
    and `true` (B, 9) give each tile's cell.
    """
    solved = tiles.take_along_dim(predicted.argsort(1)[..., None, None, None], dim=1)
    columns = {
        "window": denormalize(windows),
        "shuffled": _mosaic(tiles),
        "as it sees them": _mosaic(inputs),
        "put back": _mosaic(solved),
    }
    marks = {"put back": [(f"{count} of 9", count == 9) for count in (predicted == true).sum(1).tolist()]}
    return marked_grid("Puzzles, as the network solves them", columns, marks)


def _mosaic(tiles: Tensor) -> Tensor:
    """Joins nine normalised tiles, in row-major order, into one image with white seams."""
    seam = max(1, tiles.shape[-1] // 16)
    grid = F.pad(denormalize(tiles), (0, seam, 0, seam), value=1).unflatten(1, (3, 3))
    return grid.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)[..., :-seam, :-seam]
