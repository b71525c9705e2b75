"""MNIST: how far DREG lowers a network's peak input gradient.

python -m benchmarks.replication.mnist --data FOLDER

An image's gradient is the Frobenius norm of the Jacobian of the logits by the standardised pixels, after the
last epoch. The peak is the largest over the test images. A seed's reduction is 1 - (peak with DREG) / (peak
without), from the same starting weights and batches, and the figure is its mean over the seeds.
"""

import argparse
import collections
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.replication import figures
from benchmarks.replication.command import create_parser, log, positive, run
from benchmarks.replication.images import read_images
from tilefuse.chainzrule.base import DREG_STRENGTH
from tilefuse.chainzrule.tails import gradient_norms, tail_ratio_from_norms
from tilefuse.methods.chainzrule import DREG
from tilefuse.nn import ChainzRule
from tilefuse.training import Recipe, shuffled_batches, train

OURS, ABLATION, MLP = "ChainzRule", "ChainzRule, no DREG", "ReLU MLP"
STRENGTHS = {OURS: DREG_STRENGTH, ABLATION: 0.0, MLP: 0.0}
WIDTHS = (64, 64)
BATCH_SIZE = 128

Split = tuple[Tensor, Tensor]


def train_model(name: str, split: Split, epochs: int, seed: int) -> nn.Module:
    rows, labels = split
    inputs, classes = rows.shape[1], int(labels.max()) + 1
    torch.manual_seed(seed)
    if name == MLP:
        hidden = (x for pair in itertools.pairwise((inputs, *WIDTHS)) for x in (nn.Linear(*pair), nn.ReLU()))
        network = nn.Sequential(*hidden, nn.Linear(WIDTHS[-1], classes))
    else:
        network = ChainzRule(inputs, WIDTHS, classes)
    batch_size = min(BATCH_SIZE, len(rows))
    recipe = Recipe(epochs * (len(rows) // batch_size), 1e-3, weight_decay=0.0)
    generator = torch.Generator().manual_seed(seed)
    method = DREG(network.to(rows.device), strength=STRENGTHS[name])
    collections.deque(
        train(method, shuffled_batches(split, batch_size, generator), recipe, generator), maxlen=0
    )
    return network


def scores(network: nn.Module, rows: Tensor, labels: Tensor) -> dict[str, float]:
    norms = gradient_norms(network, rows)
    return {
        "accuracy": figures.accuracy_percent(
            network(rows).argmax(1).numpy(force=True), labels.numpy(force=True)
        ),
        "peak": norms.max().item(),
        "mean": norms.mean().item(),
        "tail_ratio": tail_ratio_from_norms(norms),
    }


def measure(arguments: argparse.Namespace) -> dict:
    splits = [
        (torch.from_numpy(pixels[..., 0]).flatten(1).float(), torch.from_numpy(labels))
        for pixels, labels in read_images(arguments.data, side=28)
    ]
    deviation, mean = torch.std_mean(splits[0][0])  # global, since border pixels barely vary
    training, test = (
        (((rows - mean) / deviation).to(arguments.device), labels.to(arguments.device))
        for rows, labels in splits
    )
    models = {}
    for name in STRENGTHS:
        runs = []
        for seed in range(arguments.seeds):
            runs.append(scores(train_model(name, training, arguments.epochs, seed), *test))
            log(f"{name}, seed {seed}: {runs[-1]}")
        models[name] = figures.summaries(runs)
    peaks = {name: np.array(model["peak"]["values"]) for name, model in models.items()}
    return {
        "data": arguments.data.resolve().name,
        "rows": {"train": len(training[0]), "test": len(test[0])},
        "epochs": arguments.epochs,
        "models": models,
        "peak_reduction_percent": {
            name: figures.with_interval(100 * (1 - peaks[OURS] / peaks[name])) for name in (ABLATION, MLP)
        },
    }


def markdown(results: dict) -> str:
    reductions = results["peak_reduction_percent"]
    rows = [
        (name, *map(figures.cell, model.values()), figures.interval_cell(reductions.get(name), 1))
        for name, model in results["models"].items()
    ]
    header = ("model", "accuracy", "peak gradient", "mean gradient", "τ", "ChainzRule's peak is lower by, %")
    return figures.table(header, rows)


def main(command_line: Sequence[str] | None = None) -> None:
    parser = create_parser("mnist", __doc__, data="a folder with the four IDX files", seeds=5)
    parser.add_argument("--epochs", type=positive(int), default=10)
    run(parser, command_line, measure, markdown)


if __name__ == "__main__":
    main()
