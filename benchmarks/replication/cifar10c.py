"""CIFAR-10-C: heads on a frozen ResNet-18, trained on clean images and scored on corrupted ones.

python -m benchmarks.replication.cifar10c --data CIFAR10 [--corrupted CIFAR10C]
"""

import argparse
import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.replication import corruptions, figures, heads
from benchmarks.replication.command import create_parser, log, positive, run
from benchmarks.replication.images import cached_features, read_images
from tilefuse.encoders import load_encoder
from tilefuse.evaluation.splits import hold_out


def measure(arguments: argparse.Namespace) -> dict:
    (pixels, labels), test = read_images(arguments.data, side=32)
    if arguments.corrupted is None:
        corrupted = corruptions.noise_and_blur(*test)
    else:
        corrupted = corruptions.official(arguments.corrupted)
    encoder = load_encoder(arguments.encoder).to(arguments.device)

    def encoded(name: str, pixels: np.ndarray, labels: np.ndarray) -> heads.Split:
        log(f"features of {len(pixels)} images: {name}")
        return cached_features(encoder, pixels, arguments.image_size, arguments.cache), labels

    rows, _ = encoded("training", pixels, labels)
    train, dev = ((rows[x.numpy()], labels[x.numpy()]) for x in hold_out(torch.from_numpy(labels), seed=0))
    clean = encoded("test", *test)
    severities = collections.defaultdict(list)
    for name, *split in corrupted:
        severities[name].append(encoded(name, *split))

    def score(model: Any) -> dict[str, float]:
        def accuracy(split: heads.Split) -> float:
            return figures.accuracy_percent(model.predict(split[0]), split[1])

        grid = np.array([[accuracy(split) for split in splits] for splits in severities.values()])
        return {
            "clean": accuracy(clean),
            "corrupted": grid.mean(),
            **dict(zip(severities, grid.mean(1), strict=True)),
            **{f"severity_{level}": mean for level, mean in enumerate(grid.mean(0), 1)},
        }

    models = heads.compare(heads.CLASSIFIERS, train, dev, score, arguments)
    source = f"CIFAR-10-C, {len(severities)} of its {len(corruptions.BENCHMARK)} corruptions"
    return {
        "data": source if arguments.corrupted else "Noise and blur, in place of CIFAR-10-C",
        "corruptions": list(severities),
        "encoder": arguments.encoder,
        "image_size": arguments.image_size,
        "rows": {"train": len(train[1]), "dev": len(dev[1]), "test": len(clean[1])},
        "models": models,
        "gains": heads.gains(models, "corrupted"),
    }


def markdown(results: dict) -> str:
    table = heads.markdown(results, {"clean": ("clean", 2), "corrupted": ("corrupted", 2)})
    return f"{results['data']}, at {results['image_size']} pixels:\n\n{table}"


def main(command_line: Sequence[str] | None = None) -> None:
    parser = create_parser("cifar10c", __doc__, data="clean CIFAR-10: the binary version's folder", seeds=5)
    parser.add_argument("--corrupted", type=Path, help="CIFAR-10-C's folder; without it, noise and blur")
    parser.add_argument("--encoder", default="hf-hub:timm/resnet18.a1_in1k", help="a timm name or a folder")
    parser.add_argument("--image-size", type=positive(int), default=224, help="the encoder's input")
    parser.add_argument("--cache", type=Path, default="build/replication", help="a folder for the features")
    heads.add_options(parser)
    run(parser, command_line, measure, markdown)


if __name__ == "__main__":
    main()
