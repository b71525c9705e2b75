"""True and predicted channels side by side. Tensors are scaled like a `ChannelEncoder`'s branch inputs."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from tilefuse.encoders.channels import LAB_UNIT
from tilefuse.pictures.grid import image_grid
from tilefuse.views.color import lab_to_rgb


def lab_figure(true: dict[str, Tensor], predicted: dict[str, Tensor]) -> Figure:
    """Shows each input alone, then combined with the channels that were predicted from it."""
    lightness, color = true["l"], true["ab"]
    columns = {"L": _rgb(lightness, 0 * color), "L + predicted ab": _rgb(lightness, predicted["ab"])}
    title = "Colour from lightness"
    if "l" in predicted:
        columns |= {"ab": _rgb(0 * lightness, color), "ab + predicted L": _rgb(predicted["l"], color)}
        title += ", and lightness from colour"
    return image_grid(title, columns | {"original": _rgb(lightness, color)})


def depth_figure(true: dict[str, Tensor], predicted: dict[str, Tensor]) -> Figure:
    """Shows RGB and HHA, each beside its prediction from the other."""
    columns = {
        "RGB": _rgb(true["l"], true["ab"]),
        "HHA from RGB": ((predicted["hha"] + 1) / 2).clamp(0, 1),
        "HHA": ((true["hha"] + 1) / 2).clamp(0, 1),
        "RGB from HHA": _rgb(predicted["l"], predicted["ab"]),
    }
    return image_grid("Red: disparity. Green: height. Blue: angle to gravity", columns)


def _rgb(lightness: Tensor, color: Tensor) -> Tensor:
    return lab_to_rgb(LAB_UNIT * torch.cat([lightness + 1, color], dim=1)).clamp(0, 1)
