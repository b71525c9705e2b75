"""Video colourisation on synthetic camera pans, scored on unseen regions of the photographs."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.demo import data
from tilefuse.demo.experiment import Comparison, Context, Outcome
from tilefuse.demo.picture import draw_image_grid
from tilefuse.encoders import convnet
from tilefuse.evaluation import calibrate
from tilefuse.methods.base import Batch
from tilefuse.methods.video_color import VideoColor
from tilefuse.training import Recipe
from tilefuse.views.color import lab_to_rgb

RECIPE = Recipe(steps=700, learning_rate=5e-3)
CLIPS_PER_PHOTO, FRAME_SIZE = 4, 64  # in a training batch
TEST_CLIPS_PER_PHOTO, TEST_FRAME_SIZE = 32, 96
TEMPERATURES = (0.003, 0.01, 0.02, 0.05, 0.1)


def run(context: Context) -> Outcome:
    photos = data.photographs("training")

    def batches(generator: torch.Generator) -> Iterator[Batch]:
        return ((clips,) for clips in data.camera_clips(photos, CLIPS_PER_PHOTO, FRAME_SIZE, generator))

    def frames(photos: Tensor, clips_per_photo: int) -> Batch:
        generator = context.generator()
        return method.views(
            (next(data.camera_clips(photos, clips_per_photo, TEST_FRAME_SIZE, generator)),), generator
        )

    encoder = convnet(1, widths=[16, 32, 32, 32], strides=[2, 2, 1, 1])
    method = VideoColor(encoder, 32, embedding_width=32)
    training_frames = frames(photos, 12)
    untrained = copy.deepcopy(method)
    calibrate(untrained, training_frames)
    context.fit("Video colourisation", method, batches, RECIPE)

    grey, colors = frames(data.photographs(context.split), TEST_CLIPS_PER_PHOTO)
    predictions = {
        "colourisation": _colorize(method, _best_temperature(method, *training_frames), grey, colors),
        "untrained encoder": _colorize(
            untrained, _best_temperature(untrained, *training_frames), grey, colors
        ),
        "same position": colors[:, 0],
    }
    errors = {name: _color_error(prediction, colors) for name, prediction in predictions.items()}
    comparison = Comparison("Colour error, Lab units", errors, "{:.2f}", higher_is_better=False)
    draw = partial(draw_image_grid, _example_grid(grey, colors, predictions["colourisation"]))
    return Outcome("Video colourisation", [comparison], "Colours copied to a grey frame", draw)


@torch.no_grad()
def _colorize(method: VideoColor, temperature: float, grey: Tensor, colors: Tensor) -> Tensor:
    """The target frames' predicted colours, enlarged to (B, 2, H, W)."""
    method = copy.copy(method)
    method.temperature = temperature
    return F.interpolate(method.predict(grey, colors[:, :-1]), grey.shape[-2:], mode="bilinear")


def _best_temperature(method: VideoColor, grey: Tensor, colors: Tensor) -> float:
    """Tuned per encoder, since the trained one's temperature would handicap the untrained one."""
    return min(TEMPERATURES, key=lambda t: _color_error(_colorize(method, t, grey, colors), colors))


def _color_error(prediction: Tensor, colors: Tensor) -> float:
    """The mean distance in the ab plane from the target frames' true colours."""
    return torch.hypot(*(prediction - colors[:, -1]).unbind(1)).mean().item()


def _example_grid(grey: Tensor, colors: Tensor, prediction: Tensor) -> dict[str, Tensor]:
    """The two clips of each photograph with the highest colour variance, regardless of their error."""
    color_variance = colors[:, -1].var((2, 3)).sum(1).view(-1, TEST_CLIPS_PER_PHOTO)
    shown = (
        color_variance.topk(2).indices + TEST_CLIPS_PER_PHOTO * torch.arange(len(color_variance))[:, None]
    ).flatten()
    grey, colors, prediction = grey[shown], colors[shown], prediction[shown]
    columns = {
        "reference": (grey[:, 0], colors[:, 0]),
        "target": (grey[:, -1], torch.zeros_like(prediction)),
        "predicted": (grey[:, -1], prediction),
        "truth": (grey[:, -1], colors[:, -1]),
    }
    return {name: lab_to_rgb(torch.cat(lab, dim=1)) for name, lab in columns.items()}
