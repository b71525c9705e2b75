"""Colourisation on pans across photographs: does it match places that it has never seen?"""

import copy
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.demo import data
from tilefuse.demo.experiment import Comparison, Outcome, Setting
from tilefuse.demo.picture import draw_sheet
from tilefuse.encoders import convnet
from tilefuse.evaluation import calibrate
from tilefuse.methods.base import Batch
from tilefuse.methods.video_color import VideoColor
from tilefuse.training import Recipe
from tilefuse.views.color import lab_to_rgb

RECIPE = Recipe(steps=700, learning_rate=5e-3)
CLIPS_EACH, FRAME_SIZE = 4, 64  # a batch has this many clips of each photograph
SCORED_CLIPS_EACH, SCORED_FRAME_SIZE = 32, 96
TEMPERATURES = (0.003, 0.01, 0.02, 0.05, 0.1)


def run(setting: Setting) -> Outcome:
    photos = data.photographs("training")

    def batches(generator: torch.Generator) -> Iterator[Batch]:
        return ((clips,) for clips in data.pans(photos, CLIPS_EACH, FRAME_SIZE, generator))

    def frames(photos: Tensor, clips_each: int) -> Batch:
        generator = setting.generator()
        return method.views((next(data.pans(photos, clips_each, SCORED_FRAME_SIZE, generator)),), generator)

    encoder = convnet(1, widths=[16, 32, 32, 32], strides=[2, 2, 1, 1])
    method = VideoColor(encoder, 32, embedding_width=32)
    familiar = frames(photos, 12)
    untrained = copy.deepcopy(method)
    calibrate(untrained, familiar)
    setting.fit("Video colourisation", method, batches, RECIPE)

    grey, colors = frames(data.photographs(setting.part), SCORED_CLIPS_EACH)
    guesses = {
        "colourisation": _colorize(method, _best_temperature(method, *familiar), grey, colors),
        "untrained encoder": _colorize(untrained, _best_temperature(untrained, *familiar), grey, colors),
        "same position": colors[:, 0],
    }
    errors = {name: _color_error(guess, colors) for name, guess in guesses.items()}
    comparison = Comparison("Colour error, Lab units", errors, "{:.2f}", higher_is_better=False)
    draw = partial(draw_sheet, _sheet(grey, colors, guesses["colourisation"]))
    return Outcome("Video colourisation", [comparison], "Colours copied to a grey frame", draw)


@torch.no_grad()
def _colorize(method: VideoColor, temperature: float, grey: Tensor, colors: Tensor) -> Tensor:
    """The target frames' predicted colours, enlarged to (B, 2, H, W)."""
    method = copy.copy(method)
    method.temperature = temperature
    return F.interpolate(method.predict(grey, colors[:, :-1]), grey.shape[-2:], mode="bilinear")


def _best_temperature(method: VideoColor, grey: Tensor, colors: Tensor) -> float:
    """Each encoder gets its own, since a softmax tuned for the trained one would handicap the other."""
    return min(TEMPERATURES, key=lambda t: _color_error(_colorize(method, t, grey, colors), colors))


def _color_error(guess: Tensor, colors: Tensor) -> float:
    """The mean distance in the ab plane from the target frames' true colours."""
    return torch.hypot(*(guess - colors[:, -1]).unbind(1)).mean().item()


def _sheet(grey: Tensor, colors: Tensor, guess: Tensor) -> dict[str, Tensor]:
    """The two clips of each photograph whose colours vary most. How well they came out plays no part."""
    variety = colors[:, -1].var((2, 3)).sum(1).view(-1, SCORED_CLIPS_EACH)
    shown = (variety.topk(2).indices + SCORED_CLIPS_EACH * torch.arange(len(variety))[:, None]).flatten()
    grey, colors, guess = grey[shown], colors[shown], guess[shown]
    columns = {
        "reference": (grey[:, 0], colors[:, 0]),
        "target": (grey[:, -1], torch.zeros_like(guess)),
        "predicted": (grey[:, -1], guess),
        "truth": (grey[:, -1], colors[:, -1]),
    }
    return {name: lab_to_rgb(torch.cat(lab, dim=1)) for name, lab in columns.items()}
