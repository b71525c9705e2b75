"""`evaluate`, the way in to every protocol."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from tilefuse.evaluation.classifiers import evaluate_classifier
from tilefuse.evaluation.options import DENSE, Options
from tilefuse.evaluation.sources import Source
from tilefuse.utils.devices import find_device
from tilefuse.utils.extras import train_extra


@torch.inference_mode(False)  # callers often turn gradients off to evaluate, and fine-tuning needs them
def evaluate(
    encoder: nn.Module | Source,
    data: Any,
    protocol: str = "knn",
    *,
    test: Any = None,
    fraction: float | Iterable[float] = 1.0,
    validation: bool = False,
    untrained: bool | nn.Module = True,
    epochs: int | None = None,
    freeze: int = 0,
    image_size: int | None = None,
    neighbours: Source | None = None,
    predictions: Source | None = None,
    curve: Source | None = None,
    device: str | torch.device = "auto",
    seed: int = 0,
    on_stage: Callable[[str], object] = lambda stage: None,
) -> dict[str, Any]:
    """Scores an encoder beside its untrained twin, and returns what `tilefuse eval --json` prints.

    Args:
        encoder: a run folder, an encoder folder, a timm name, or a module, (B, 3, S, S) -> (B, D), which is
            left as it is.
        data: labelled images: a path or a torch Dataset. For segmentation and detection, a folder in Pascal
            VOC's or COCO's layout.
        protocol: "knn", "linear", "finetune", "layers", "segmentation" or "detection".
        test: the images to score, in place of `data`'s own test part.
        fraction: the share of each class whose labels may be used. Several give a curve.
        validation: score on a fifth of the training images, and leave the test part unread.
        untrained: False skips the baseline, and a module replaces it.
        epochs: of training, for finetune, segmentation and detection.
        freeze: how many of the encoder's first blocks do not train. All of the baseline's do.
        image_size: S, for a module with no `pretrained_cfg`. For segmentation and detection, the longer side
            to which images are scaled.
        neighbours: where to save a picture of nearest neighbours.
        predictions: where to save a picture of predicted masks or boxes.
        curve: where to save a plot of the scores over the fractions, or for layers over the blocks.
        on_stage: is told each step as it starts.
    """
    options = Options(
        protocol=protocol,
        test=test,
        fractions=sorted(set(fraction)) if isinstance(fraction, Iterable) else [fraction],
        validation=validation,
        untrained=untrained,
        epochs=epochs,
        freeze=freeze,
        image_size=image_size,
        neighbours=neighbours,
        predictions=predictions,
        curve=curve,
        device=find_device(device),
        seed=seed,
        on_stage=on_stage,
    )
    if protocol not in DENSE:
        return evaluate_classifier(encoder, data, options)
    with train_extra():
        from tilefuse.evaluation.dense.report import evaluate_dense  # only these need pycocotools

    return evaluate_dense(encoder, data, options)
