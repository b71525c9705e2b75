"""Prepares a trained encoder to train on, at a run's image size."""

from typing import Any

import timm
import torch
from torch import nn

from tilefuse.encoders.conversion import to_timm
from tilefuse.encoders.creation import check_size, describe_input, is_vit, resolve_name, timm_model
from tilefuse.encoders.folders import is_timm_model
from tilefuse.encoders.hub import HubEncoder
from tilefuse.encoders.inference import explain_input_errors, normalization, resize_input
from tilefuse.encoders.sources import Source, load_encoder


def trainable_encoder(source: Source, image_size: int, drop_path_rate: float = 0.0) -> Any:
    """Like `create_encoder`, but with the weights and normalisation of `source`. Drop path is for ViTs."""
    model = load_encoder(source).to("cpu", torch.float32)
    with torch.random.fork_rng(devices=[]):
        if isinstance(model, HubEncoder):
            with explain_input_errors(f"images of {image_size} pixels"):
                model = to_timm(model, image_size)
        if is_timm_model(model):
            model = _rebuilt(model, image_size, drop_path_rate)
        describe_input(model, image_size, **normalization(model))
        check_size(model, image_size, "image_size")
        _freeze_unused(model.requires_grad_(), image_size)
    return model.train()


def encoder_name(model: Any) -> str:
    """timm's architecture, transformers' model type, or the module's class."""
    if isinstance(model, HubEncoder):
        return model.model.config.model_type
    return model.pretrained_cfg["architecture"] if is_timm_model(model) else type(model).__name__


def training_name(model: Any) -> str:
    """The `encoder_name` of the model that `trainable_encoder` makes of this one."""
    if isinstance(model, HubEncoder):
        with torch.random.fork_rng(devices=[]):
            model = to_timm(model, 32 if model.patch_size == 1 else 2 * model.patch_size)
    return encoder_name(model)


def patch_size_of(name: str) -> int:
    """The `patch_size` of the encoder that `create_encoder` builds for this name."""
    if not is_vit(name):
        return 1
    architecture, arguments = resolve_name(name)
    with torch.device("meta"):
        return patch_size(timm.create_model(architecture, **arguments))


def patch_size(model: Any) -> int:
    """What an image's side must be a multiple of."""
    if isinstance(model, HubEncoder):
        return model.patch_size
    embedding = getattr(model, "patch_embed", None)
    return embedding.feat_ratio() if embedding is not None and hasattr(embedding, "feat_ratio") else 1


def nearest_multiple(size: float, patch: int) -> int:
    return patch * max(1, round(size / patch))


def _rebuilt(model: Any, size: int, drop_path_rate: float) -> Any:
    """A new timm model with these weights, so that an export records the arguments that build it."""
    if hasattr(model, "reset_classifier") and model.num_classes:
        model.reset_classifier(0)
    resize_input(model, size)
    name, arguments = encoder_name(model), timm.models.get_model_args(model)
    if is_vit(name):
        arguments |= {"dynamic_img_size": True, "drop_path_rate": drop_path_rate}
    rebuilt = timm_model(name, size, name, arguments)
    shapes = [{key: x.shape for key, x in each.state_dict().items()} for each in (model, rebuilt)]
    if shapes[0] != shapes[1]:  # a module that its owner has changed
        return model
    rebuilt.load_state_dict(model.state_dict())
    rebuilt.pretrained_cfg = model.pretrained_cfg
    return rebuilt


def _freeze_unused(model: nn.Module, size: int) -> None:
    """DDP would wait for the gradients of parameters that the features do not use, such as a mask token."""
    if not (parameters := list(model.parameters())):
        raise ValueError(f"the encoder, a {type(model).__name__}, has no parameters to train")
    with torch.enable_grad():
        features = model.eval()(torch.zeros(1, 3, size, size))
        gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
