"""Creating untrained encoders by name."""

import difflib
from collections.abc import Sequence
from typing import Any

import timm
import torch

from tilefuse.encoders.channels import tilefuse_channels
from tilefuse.encoders.cpu_autocast import avoid_slow_kernels
from tilefuse.encoders.tokens import fix_positions, has_fixed_positions
from tilefuse.views import MEAN, STD

_VIT = {"num_heads": 2, "mlp_ratio": 2, "weight_init": "jax"}  # the default init is too small at this width
_RESNET = {
    "stem_type": "deep",
    "stem_width": 24,
    "block_reduce_first": 2,
    # With timm's defaults only the strided shortcuts are active at init, and they see 1 position in 16.
    "avg_down": True,
    "zero_init_last": False,
}

# Small encoders for 32-pixel images. Each is a timm architecture plus arguments, so plain timm can load it.
SMALL: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet_32px": ("resnet18", _RESNET | {"layers": (0, 1, 1, 0), "channels": (48, 128, 384, 384)}),
    # Twice the output resolution, for small tiles and dense prediction.
    "resnet_2stage_32px": (
        "resnet18",
        _RESNET
        | {"stem_width": 16, "layers": (1, 1, 0, 0), "channels": (32, 192, 192, 192), "output_stride": 8},
    ),
    "resnet_3stage_32px": (
        "resnet18",
        _RESNET
        | {"stem_width": 16, "layers": (1, 1, 1, 0), "channels": (32, 96, 256, 256), "output_stride": 16},
    ),
    # For tracking, at any size: 64 features at stride 8.
    "resnet_stride8": (
        "resnet18",
        _RESNET
        | {"layers": (1, 1, 0, 0), "channels": (32, 64, 64, 64), "stem_width": 16, "block_reduce_first": 1},
    ),
    "vit_32px": (
        "vit_tiny_patch16_224",
        _VIT | {"patch_size": 4, "embed_dim": 96, "depth": 3},
    ),
    "vit_conv_32px": (
        "vit_tiny_r_s16_p8_224",
        _VIT | {"patch_size": 2, "embed_dim": 128, "depth": 2},
    ),
}
_RESIZABLE_VITS = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")  # timm's modules


def create_encoder(name: str, image_size: int, **options: Any) -> Any:
    """Creates an untrained timm model with no classifier, for square images.

    Args:
        name: A timm architecture, such as "resnet50", or one of the small encoders: "resnet_32px",
            "resnet_2stage_32px", "resnet_3stage_32px", "resnet_stride8", "vit_32px" and "vit_conv_32px".
        image_size: The input's side, in pixels. It is recorded in the model's `pretrained_cfg`.
        **options: Passed to `timm.create_model`.

    Returns:
        A model that maps images (B, 3, image_size, image_size) to features (B, num_features).

    Raises:
        ValueError: If the name is unknown, or the model cannot take this image size.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_encoder
        >>> create_encoder("resnet_32px", 32)(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 384])
    """
    architecture, arguments = _resolve(name)
    if is_vit(name):
        arguments |= {"img_size": image_size, "dynamic_img_size": True}  # local crops are smaller
    elif timm.get_pretrained_cfg_value(architecture, "fixed_input_size"):
        arguments |= {"img_size": image_size}
    return _create(name, image_size, architecture, arguments | options)


def create_channel_encoder(name: str, image_size: int, inputs: Sequence[str], **options: Any) -> Any:
    """Creates an untrained encoder with a separate convnet for each group of channels.

    It takes normalised RGB, like any other encoder, and converts the colours itself. timm can load a saved
    one only after `import tilefuse.encoders`.

    Args:
        name: Each branch's convnet, as for `create_encoder`.
        image_size: The input's side, in pixels.
        inputs: Each branch's channels: "l" or "ab" of Lab, "rgb", or "hha". An "hha" branch is not part of
            the forward pass; call it as `encoder.branches["hha"]`.
        **options: Passed to `timm.create_model` for each branch.

    Returns:
        A model that maps images (B, 3, H, W) to the branches' concatenated features (B, num_features).

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_channel_encoder
        >>> encoder = create_channel_encoder("resnet_2stage_32px", 32, ["l", "ab"])
        >>> encoder(torch.randn(2, 3, 32, 32)).shape, encoder.branches["l"].num_features
        (torch.Size([2, 384]), 192)
    """
    architecture, arguments = _resolve(name)
    if is_vit(name) or timm.get_pretrained_cfg_value(architecture, "fixed_input_size"):
        raise ValueError(f"the encoder must be a convnet, such as resnet18; got {name!r}")
    branches = {"inputs": list(inputs), "branch": architecture, "branch_args": arguments | options}
    return _create(name, image_size, tilefuse_channels.__name__, branches)


def _create(name: str, image_size: int, architecture: str, arguments: dict[str, Any]) -> Any:
    try:
        model = timm.create_model(architecture, num_classes=0, **arguments)
    except (AssertionError, RuntimeError, TypeError) as error:
        # timm checks the patch size with an assert that has no message.
        cause = str(error) or "its patches must divide the image; try a multiple of 32"
        raise ValueError(f"timm cannot build {name!r} for images of {image_size} pixels: {cause}") from error

    # The other keys of timm's pretrained_cfg describe the published weights, which are not loaded.
    kept = ("architecture", "fixed_input_size", "first_conv", "classifier")
    model.pretrained_cfg = model.default_cfg = {key: model.pretrained_cfg.get(key) for key in kept} | {
        "input_size": (arguments.get("in_chans", 3), image_size, image_size),
        "mean": MEAN,
        "std": STD,
        "crop_pct": 0.875 if image_size > 64 else 1.0,
        "interpolation": "bicubic",
    }
    check_size(model, image_size, "image_size")
    avoid_slow_kernels(model)
    return model.to(memory_format=torch.channels_last)


def untrained_twin(model: Any, seed: int) -> Any:
    """Returns a new model with `model`'s architecture and the initial weights of a run with this seed.

    It is the untrained baseline for an evaluation. The global random state is left unchanged.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_encoder, untrained_twin
        >>> _ = torch.manual_seed(7)
        >>> encoder = create_encoder("resnet_32px", 32)
        >>> all(map(torch.equal, untrained_twin(encoder, seed=7).parameters(), encoder.parameters()))
        True
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        twin = timm.create_model(model.pretrained_cfg["architecture"], **timm.models.get_model_args(model))
    if has_fixed_positions(model):
        fix_positions(twin)
    twin.pretrained_cfg = twin.default_cfg = dict(model.pretrained_cfg)
    return twin.to(memory_format=torch.channels_last).train(model.training)


def is_vit(name: str) -> bool:
    """Whether this encoder is a non-hierarchical ViT that accepts any image size."""
    return timm.models.is_model_in_modules(_resolve(name)[0], _RESIZABLE_VITS)


@torch.no_grad()
def check_size(model: Any, size: int, option: str) -> None:
    """Raises a ValueError that names `option`, unless the model encodes images of this size."""
    images = next(model.parameters()).new_zeros(1, model.pretrained_cfg["input_size"][0], size, size)
    training = model.training
    try:
        shape = tuple(model.eval()(images).shape[1:])
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"{option} is {size}, which the encoder cannot take: {error}") from error
    finally:
        model.train(training)
    if shape != (model.num_features,):
        raise ValueError(
            f"the encoder gives {shape}, not its {model.num_features} features: use a ResNet or ViT"
        )


def _resolve(name: str) -> tuple[str, dict[str, Any]]:
    architecture, arguments = SMALL.get(name, (name, {}))
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(name, [*SMALL, *timm.list_models()])
        hint = f"did you mean {', '.join(close)}?" if close else f"use a timm name, or {', '.join(SMALL)}"
        raise ValueError(f"there is no encoder {name!r}; {hint}")
    if "." in architecture:
        raise ValueError(
            f"{name!r} names published weights, but training starts afresh: use {name.split('.')[0]}"
        )
    return architecture, dict(arguments)
