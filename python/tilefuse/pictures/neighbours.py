"""Query images and their nearest training images, under each encoder."""

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from tilefuse.pictures.labels import drawable_names

_SAME, _OTHER = (0.16, 0.44, 0.73), (0.95, 0.55, 0.1)
_IMAGE_INCHES = 0.62


def neighbours_figure(queries: Tensor, names: list[str], found: dict[str, tuple[Tensor, Tensor]]) -> Figure:
    """Draws a row for each query, and a block of neighbours for each encoder.

    Args:
        queries: (Q, 3, S, S), in [0, 1].
        names: The queries' class names.
        found: Per encoder, the neighbours (Q, K, 3, S, S) and whether each has its query's class (Q, K).
    """
    widths = [1, *(same.shape[1] for _, same in found.values())]
    size = max(2 + _IMAGE_INCHES * sum(widths), 5), 0.9 + _IMAGE_INCHES * len(queries)
    figure = Figure(figsize=size, layout="compressed")
    first, *blocks = figure.subplots(1, len(widths), width_ratios=widths)
    _draw(first, "query", queries[:, None], torch.ones(len(queries), 1, 3))
    names, font_options = drawable_names(names)
    first.set_yticks(range(len(names)), names, fontsize=9, **font_options)
    for axes, (name, (images, same)) in zip(blocks, found.items(), strict=True):
        _draw(axes, name, images, torch.where(same[..., None], torch.tensor(_SAME), torch.tensor(_OTHER)))
    handles = [Patch(color=_SAME, label="the query's class"), Patch(color=_OTHER, label="another class")]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def _draw(axes: Axes, title: str, images: Tensor, colors: Tensor) -> None:
    """Draws images (rows, columns, 3, S, S) with borders in `colors` (rows, columns, 3)."""
    rows, columns, _, side, _ = images.shape
    border = max(1, side // 16)
    cells = torch.ones(rows, columns, 3, side + 3 * border, side + 3 * border)
    cells[..., :-border, :-border] = colors[..., None, None]
    cells[..., border : border + side, border : border + side] = images
    mosaic = cells.permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    axes.imshow(mosaic.numpy(), extent=(-0.5, columns - 0.5, rows - 0.5, -0.5))
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.tick_params(length=0)
    axes.set_title(title, fontsize=11)
