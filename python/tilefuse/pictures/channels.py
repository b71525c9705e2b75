"""Channels beside what a network predicts of them. All are in the units of a `ChannelEncoder`'s branches."""

import torch
from matplotlib.figure import Figure
from torch import Tensor

from tilefuse.encoders.channels import LAB_UNIT
from tilefuse.pictures.sheet import sheet
from tilefuse.views.color import lab_to_rgb


def lab_sheet(true: dict[str, Tensor], predicted: dict[str, Tensor]) -> Figure:
    """Each input, and the image that it makes together with the prediction from it."""
    lightness, color = true["l"], true["ab"]
    columns = {"L": _rgb(lightness, 0 * color), "L + predicted ab": _rgb(lightness, predicted["ab"])}
    title = "Colour from lightness"
    if "l" in predicted:
        columns |= {"ab": _rgb(0 * lightness, color), "ab + predicted L": _rgb(predicted["l"], color)}
        title += ", and lightness from colour"
    return sheet(title, columns | {"original": _rgb(lightness, color)})


def depth_sheet(true: dict[str, Tensor], predicted: dict[str, Tensor]) -> Figure:
    columns = {
        "RGB": _rgb(true["l"], true["ab"]),
        "HHA from RGB": ((predicted["hha"] + 1) / 2).clamp(0, 1),
        "HHA": ((true["hha"] + 1) / 2).clamp(0, 1),
        "RGB from HHA": _rgb(predicted["l"], predicted["ab"]),
    }
    return sheet("Red: disparity. Green: height. Blue: angle to gravity", columns)


def _rgb(lightness: Tensor, color: Tensor) -> Tensor:
    return lab_to_rgb(LAB_UNIT * torch.cat([lightness + 1, color], dim=1)).clamp(0, 1)
