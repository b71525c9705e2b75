"""SimCLR on digits: few-label kNN accuracy of the learned features, against raw pixels."""

import copy
from functools import partial

import torch
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from sklearn.manifold import TSNE
from torch import Tensor, nn

from tilefuse.demo import data
from tilefuse.demo.experiment import Comparison, Context, Outcome
from tilefuse.encoders import convnet
from tilefuse.evaluation import calibrate, few_label_accuracy
from tilefuse.methods import SimCLR
from tilefuse.training import Recipe, shuffled_batches
from tilefuse.views import Tone, Warp, compose

RECIPE = Recipe(steps=1500, learning_rate=5e-3)
BATCH_SIZE = 128
AUGMENT = compose(
    Warp(shift=1.0, degrees=15, zoom=1.2, shear=0.25), Tone(contrast=1.5, brightness=0.2, noise=0.2)
)
LABELS_PER_CLASS = 2


def run(context: Context) -> Outcome:
    training, test = data.digits("training"), data.digits(context.split)
    backbone = convnet(1, widths=[16, 32, 64], strides=[1, 2, 2])  # (B, 64, 2, 2)
    encoder = nn.Sequential(backbone, nn.Flatten(), nn.Linear(256, 128), nn.BatchNorm1d(128), nn.ReLU())
    untrained = copy.deepcopy(encoder)
    calibrate(untrained, (training.inputs,))
    method = SimCLR(encoder, 128, AUGMENT, projection_width=64, temperature=0.5)
    context.fit("SimCLR", method, partial(shuffled_batches, (training.inputs,), BATCH_SIZE), RECIPE)

    @torch.no_grad()
    def score(features: nn.Module) -> float:
        return few_label_accuracy(
            features(training.inputs),
            training.labels,
            features(test.inputs),
            test.labels,
            per_class=LABELS_PER_CLASS,
            draws=100,
            generator=context.generator(),
        )

    comparison = Comparison(
        f"kNN accuracy, {LABELS_PER_CLASS} labels a digit",
        {"SimCLR": score(encoder), "untrained encoder": score(untrained), "raw pixels": score(nn.Flatten())},
        "{:.1f}%",
        higher_is_better=True,
    )
    draw = partial(_draw_tsne, encoder(test.inputs).detach(), test.labels)
    return Outcome("SimCLR", [comparison], "t-SNE of features learned without labels", draw)


def _draw_tsne(features: Tensor, labels: Tensor, axes: Axes) -> None:
    points = torch.from_numpy(TSNE(metric="cosine", random_state=0).fit_transform(features.numpy()))
    axes.scatter(
        points[:, 0].numpy(),
        points[:, 1].numpy(),
        c=labels.numpy(),
        cmap="tab10",
        s=14,
        linewidths=0,
        alpha=0.85,
    )
    halo = [withStroke(linewidth=3, foreground="white")]
    for digit in labels.unique().tolist():
        x, y = points[labels == digit].median(0).values.tolist()
        axes.annotate(str(digit), (x, y), (9, 7), textcoords="offset points", size=14, path_effects=halo)
    axes.margins(0.1)
    axes.set_axis_off()
