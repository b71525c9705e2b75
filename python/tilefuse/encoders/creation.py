"""Creating untrained encoders by name."""

import difflib
from collections.abc import Sequence
from typing import Any

import timm
import torch

from tilefuse.encoders.channels import tilefuse_channels
from tilefuse.encoders.cpu_autocast import avoid_slow_kernels
from tilefuse.encoders.folders import is_timm_model
from tilefuse.encoders.inference import check_shape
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
        A model that maps images (B, 3, image_size, image_size) to features (B, D). D is `num_features`, but
        `head_hidden_size` in models that have a layer after their pooling, such as MobileNetV3.

    Raises:
        ValueError: If the name is unknown, or the model cannot take this image size.

    Example:
        >>> import torch
        >>> from tilefuse.encoders import create_encoder
        >>> create_encoder("resnet_32px", 32)(torch.randn(2, 3, 32, 32)).shape
        torch.Size([2, 384])
    """
    architecture, arguments = resolve_name(name)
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
    architecture, arguments = resolve_name(name)
    if is_vit(name) or timm.get_pretrained_cfg_value(architecture, "fixed_input_size"):
        raise ValueError(f"the encoder must be a convnet, such as resnet18; got {name!r}")
    branches = {"inputs": list(inputs), "branch": architecture, "branch_args": arguments | options}
    return _create(name, image_size, tilefuse_channels.__name__, branches)


def _create(name: str, image_size: int, architecture: str, arguments: dict[str, Any]) -> Any:
    model = timm_model(name, image_size, architecture, arguments)
    describe_input(model, image_size, arguments.get("in_chans", 3))
    check_size(model, image_size, "image_size")
    return model


def timm_model(name: str, image_size: int, architecture: str, arguments: dict[str, Any]) -> Any:
    try:
        model = timm.create_model(architecture, **{"num_classes": 0} | arguments)
    except (AssertionError, RuntimeError, TypeError) as error:
        # timm checks the patch size with an assert that has no message.
        cause = str(error) or "its patches must divide the image; try a multiple of 32"
        raise ValueError(f"timm cannot build {name!r} for images of {image_size} pixels: {cause}") from error
    avoid_slow_kernels(model)
    return model.to(memory_format=torch.channels_last)


def describe_input(model: Any, size: int, channels: int = 3, mean: Any = MEAN, std: Any = STD) -> None:
    """Sets `pretrained_cfg` for a run. The keys that describe published weights are dropped."""
    config = getattr(model, "pretrained_cfg", {})
    kept = [key for key in ("architecture", "fixed_input_size", "first_conv", "classifier") if key in config]
    model.pretrained_cfg = model.default_cfg = {key: config[key] for key in kept} | {
        "input_size": (channels, size, size),
        "mean": tuple(mean),
        "std": tuple(std),
        "crop_pct": 0.875 if size > 64 else 1.0,
        "interpolation": "bicubic",
    }


def output_width(model: Any) -> int:
    """D, for a model that maps images to features (B, D). timm's `num_features` is the last map's width."""
    return getattr(model, "head_hidden_size", None) or model.num_features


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
    return timm.models.is_model_in_modules(resolve_name(name)[0], _RESIZABLE_VITS)


def is_resnet(name: str) -> bool:
    return timm.models.is_model_in_modules(resolve_name(name)[0], ["resnet"])


def is_vit_model(model: Any) -> bool:
    return is_timm_model(model) and is_vit(model.pretrained_cfg["architecture"])


@torch.no_grad()
def check_size(model: Any, size: int, option: str) -> None:
    """Raises a ValueError that names `option`, unless the model encodes such images. Records their width."""
    images = next(model.parameters(), torch.empty(0))
    images = images.new_zeros(1, model.pretrained_cfg["input_size"][0], size, size)
    training = model.training
    try:
        features = model.eval()(images)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(f"{option} is {size}, which the encoder cannot take: {error}") from error
    finally:
        model.train(training)
    check_shape(features, 1)
    model.head_hidden_size = features.shape[1]


def resolve_name(name: str) -> tuple[str, dict[str, Any]]:
    """timm's architecture, and the arguments that a small encoder adds."""
    architecture, arguments = SMALL.get(name, (name, {}))
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(name, [*SMALL, *timm.list_models()])
        hint = f"did you mean {', '.join(close)}?" if close else f"use a timm name, or {', '.join(SMALL)}"
        hint = "to start from a folder or a hub model, give it as --init" if "/" in name else hint
        raise ValueError(f"there is no encoder {name!r}; {hint}")
    if "." in architecture:
        plain = name.partition(".")[0]
        raise ValueError(
            f"{name!r} names published weights: give it as --init, or to start afresh use {plain}"
        )
    return architecture, dict(arguments)
