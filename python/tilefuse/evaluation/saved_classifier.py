"""Saves and loads a fine-tuned classifier."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from tilefuse.encoders import load_encoder
from tilefuse.encoders.folders import is_timm_model, write_model
from tilefuse.encoders.inference import Preprocessing
from tilefuse.evaluation.finetune import Classifier
from tilefuse.utils.checks import check_format
from tilefuse.utils.files import staged

FORMAT = 1
HEAD_FILE = "head.safetensors"


def check_new_folder(out: str | os.PathLike[str]) -> None:
    path = Path(out).expanduser()
    nearest = next(x for x in (path, *path.absolute().parents) if os.path.lexists(x))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK) or (nearest == path and any(path.iterdir())):
        raise ValueError(f"the classifier needs a new or empty folder that can be written; got {out}")


@torch.no_grad()
def save_classifier(
    model: Classifier, preprocessing: Preprocessing, classes: list[str], out: str | os.PathLike[str]
) -> None:
    """Writes an encoder's folder and the head. A timm model also gets the head as its own classifier."""
    norm: Any = model.norm  # folded into the head
    weight = model.head.weight * (norm.running_var + norm.eps).rsqrt()
    head = {"weight": weight.cpu(), "bias": (model.head.bias - weight @ norm.running_mean).cpu()}
    encoder: Any = copy.deepcopy(model.encoder).cpu()
    config = {}
    if hasattr(encoder, "pretrained_cfg"):
        encoder.pretrained_cfg = encoder.pretrained_cfg | {
            "input_size": (3, preprocessing.size, preprocessing.size)
        }
    if is_timm_model(encoder) and (whole := _with_classifier(encoder, head)) is not None:
        encoder, config = whole, {"label_names": classes}
    (folder := Path(out).expanduser()).mkdir(parents=True, exist_ok=True)
    with staged(folder) as stage:
        write_model(encoder, stage, **config)
        save_file(head, stage / HEAD_FILE, {"tilefuse_format": str(FORMAT), "classes": json.dumps(classes)})


def load_classifier(folder: str | os.PathLike[str]) -> Any:
    """Loads what `tilefuse eval --protocol finetune --out` saved, in eval mode.

    Returns:
        A module that maps normalised images (B, 3, S, S) to logits (B, classes). Its `classes` are their
        names, and its `pretrained_cfg` gives the preprocessing, so `embed` writes its logits.

    Example:
        >>> import torch
        >>> from torch.utils.data import TensorDataset
        >>> from tilefuse.encoders import create_encoder
        >>> from tilefuse.evaluation import evaluate, load_classifier
        >>> data = TensorDataset(torch.rand(8, 3, 8, 8), torch.arange(8) % 2)
        >>> encoder = create_encoder("vit_32px", 8, depth=1)
        >>> scores = evaluate(encoder, data, "finetune", epochs=1, untrained=False, out="classifier")
        >>> classifier = load_classifier("classifier")
        >>> classifier.classes, classifier(torch.randn(4, 3, 8, 8)).shape
        (['0', '1'], torch.Size([4, 2]))
    """
    path = Path(folder).expanduser() / HEAD_FILE
    try:
        with safe_open(path, "pt") as file:
            metadata, weight, bias = file.metadata(), file.get_tensor("weight"), file.get_tensor("bias")
        version, classes = int(metadata["tilefuse_format"]), json.loads(metadata["classes"])
    except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"{folder} holds no classifier: {path} is missing or damaged") from error
    check_format(version, FORMAT, path)
    encoder, head = load_encoder(folder), nn.Linear(weight.shape[1], len(weight), device="meta")
    head.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    model: Any = nn.Sequential(encoder, head).eval()
    model.classes = classes
    model.pretrained_cfg = {key: x for key, x in encoder.pretrained_cfg.items() if key != "architecture"}
    return model


def _with_classifier(encoder: Any, head: dict[str, torch.Tensor]) -> nn.Module | None:
    """None if the architecture's own classifier is not one linear layer on the features."""
    if not hasattr(encoder, "reset_classifier"):
        return None
    model = copy.deepcopy(encoder)
    with torch.random.fork_rng(devices=[]):
        model.reset_classifier(len(head["bias"]))
    layer = model.get_classifier()
    if not isinstance(layer, nn.Linear) or layer.bias is None or layer.weight.shape != head["weight"].shape:
        return None
    layer.load_state_dict(head)
    return model
