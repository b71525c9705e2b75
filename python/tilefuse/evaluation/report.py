"""`evaluate`, the entry point of every protocol."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from tilefuse.evaluation.classifiers import evaluate_classifier
from tilefuse.evaluation.options import DENSE, Options
from tilefuse.evaluation.sources import PathLike
from tilefuse.utils.devices import find_device
from tilefuse.utils.extras import train_extra


@torch.inference_mode(False)  # fine-tuning needs gradients, even if the caller has disabled them
def evaluate(
    encoder: nn.Module | PathLike,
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
    neighbours: PathLike | None = None,
    predictions: PathLike | None = None,
    curve: PathLike | None = None,
    out: PathLike | None = None,
    device: str | torch.device = "auto",
    seed: int = 0,
    on_stage: Callable[[str], object] = lambda stage: None,
) -> dict[str, Any]:
    """Scores an encoder on labelled data, next to a baseline. This is `tilefuse eval`.

    The baseline of a run with `init` is its starting weights. Otherwise it is the same encoder untrained.
    Hyperparameters are chosen on validation folds of the labelled training images, separately for the
    encoder and the baseline. The test labels are used only for the final score.

    Args:
        encoder: Any source that `tilefuse.encoders.load_encoder` takes. A module is copied, not modified.
        data: Labelled images: a path or a Dataset, as for `tilefuse.data.open_data`. For the last four
            protocols, a folder in Pascal VOC's or COCO's layout.
        protocol: One of:

            - `"knn"`: a weighted nearest-neighbour vote (Wu et al., 2018, "Unsupervised Feature Learning
              via Non-Parametric Instance Discrimination");
            - `"linear"`: logistic regression on frozen features;
            - `"finetune"`: training the encoder under a linear head;
            - `"layers"`: a linear probe on each block;
            - `"segmentation"`: an FCN head (Long et al., 2015, "Fully Convolutional Networks for Semantic
              Segmentation") on a feature pyramid;
            - `"detection"`: Faster R-CNN (Ren et al., 2015, "Faster R-CNN: Towards Real-Time Object
              Detection with Region Proposal Networks") on a feature pyramid;
            - `"instances"`: Mask R-CNN (He et al., 2017, "Mask R-CNN") on a feature pyramid;
            - `"multilabel"`: training the encoder under a linear head with a sigmoid for each class.
        test: The images to score, instead of `data`'s own test split. For the first four protocols.
        fraction: The fraction of each class's labels to use. Several fractions give a curve.
        validation: Score a fifth of the training images, and never read the test split.
        untrained: Whether to score the baseline, or a module to use as the baseline.
        epochs: The training epochs, for the protocols that train the encoder.
        freeze: How many leading blocks of the encoder to freeze. An untrained baseline is never frozen.
        image_size: S, required for a module without a `pretrained_cfg`. For the last four protocols, the
            length to which each image's longer side is scaled.
        neighbours: Where to save a figure of nearest neighbours.
        predictions: Where to save a figure of predicted masks or boxes.
        curve: Where to save a plot of the scores by fraction or, for layers, by block.
        out: For finetune: a new or empty folder that gets the classifier, for `load_classifier`.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
        seed: Seeds the label subsets, the validation folds and any training.
        on_stage: Called with a description of each stage as it starts.

    Returns:
        The dict that `tilefuse eval --json` prints. Scores are in percent: `"top1"` and `"top5"` for
        classification, `"miou"` for segmentation, and `"map"` and `"map50"` for detection. Instances add
        `"box_map"`, and multilabel has `"map"` and `"map_voc07"`. The baseline's are under
        `"untrained"` or `"start"`, and `"curve"` has an entry for each fraction.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> from torch.utils.data import TensorDataset
        >>> from tilefuse.evaluation import evaluate
        >>> labels = torch.arange(30) % 3  # noisy red, green and blue images
        >>> images = 0.7 * torch.eye(3)[labels, :, None, None] + 0.3 * torch.rand(30, 3, 8, 8)
        >>> encoder = nn.Sequential(nn.Conv2d(3, 16, 8), nn.Flatten())
        >>> result = evaluate(encoder, TensorDataset(images, labels), "knn", image_size=8)
        >>> result["top1"], result["sizes"]["scored"], result["scored_on"]
        (100.0, 6, 'held-out')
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
        out=out,
        device=find_device(device),
        seed=seed,
        on_stage=on_stage,
    )
    if protocol not in DENSE:
        return evaluate_classifier(encoder, data, options)
    with train_extra():
        from tilefuse.evaluation.dense.report import evaluate_dense  # only these need pycocotools

    return evaluate_dense(encoder, data, options)
