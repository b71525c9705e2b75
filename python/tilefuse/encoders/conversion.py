"""Turns transformers' ViT, DINOv2 and ResNet into timm's, which every method trains and timm can load."""

import re
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from tilefuse.encoders.hub import HubEncoder

# Patterns over transformers' names, in its old and new spellings, and timm's names for them.
_VIT_NAMES = {
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.\1",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_RESNET_NAMES: dict[str, Any] = {
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    r"^encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"\.layer\.(\d)\.convolution": lambda match: f".conv{int(match[1]) + 1}",
    r"\.layer\.(\d)\.normalization": lambda match: f".bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
_VITS = ("vit", "vit_mae", "dinov2", "dinov2_with_registers")
_TOLERANCE = 0.01  # of the features' norm: the two libraries' LayerNorms have different epsilons


@torch.no_grad()
def to_timm(encoder: HubEncoder, size: int) -> Any:
    """The timm model with the same features at `size` pixels, or `encoder` itself if there is none."""
    kind = encoder.model.config.model_type
    if kind not in (*_VITS, "resnet"):
        return encoder
    try:
        model, weights = _vit(encoder, size) if kind in _VITS else _resnet(encoder)
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
    except (AssertionError, KeyError, RuntimeError):  # a variant with other layers, such as SwiGLU
        return encoder
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = encoder(images)
    if (model.eval()(images) - expected).norm() > _TOLERANCE * expected.norm():
        return encoder
    model.pretrained_cfg = model.pretrained_cfg | encoder.pretrained_cfg
    return model


def _vit(encoder: HubEncoder, size: int) -> tuple[Any, dict[str, Tensor]]:
    config, weights = encoder.model.config, _renamed(encoder, _VIT_NAMES)
    for name in [name for name in weights if ".attn.q." in name]:
        parts = [weights[name.replace(".q.", f".{letter}.")] for letter in "qkv"]
        weights[name.replace(".q.", ".qkv.")] = torch.cat(parts)

    # Resampled as transformers does it.
    registers = getattr(config, "num_register_tokens", 0)
    class_position, positions = weights["pos_embed"].tensor_split([1], dim=1)
    grid = positions.mT.unflatten(2, (round(positions.shape[1] ** 0.5), -1))
    grid = F.interpolate(grid, size // encoder.patch_size, mode="bicubic", antialias=registers > 0)
    weights["pos_embed"] = grid.flatten(2).mT
    weights["cls_token"] = weights["cls_token"] + class_position

    # The arguments decide every layer, so the nearest architecture only gives the model its name.
    scale = {384: "small", 1024: "large"}.get(config.hidden_size, "base")
    model = timm.create_model(
        f"vit_{scale}_patch14_dinov2" if "dinov2" in config.model_type else f"vit_{scale}_patch16_224",
        num_classes=0,
        img_size=size,
        patch_size=encoder.patch_size,
        embed_dim=config.hidden_size,
        depth=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        mlp_ratio=len(weights["blocks.0.mlp.fc1.weight"]) / config.hidden_size,
        qkv_bias=config.qkv_bias,
        init_values=1e-5 if "blocks.0.ls1.gamma" in weights else None,
        reg_tokens=registers,
        no_embed_class=True,
    )
    return model, weights


def _resnet(encoder: HubEncoder) -> tuple[Any, dict[str, Tensor]]:
    config = encoder.model.config
    architecture, expansion = ("resnet50", 4) if config.layer_type == "bottleneck" else ("resnet18", 1)
    channels = [width // expansion for width in config.hidden_sizes]
    model = timm.create_model(architecture, num_classes=0, layers=list(config.depths), channels=channels)
    return model, _renamed(encoder, _RESNET_NAMES)


def _renamed(encoder: HubEncoder, patterns: dict[str, Any]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in encoder.model.state_dict().items():
        for pattern, replacement in patterns.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    return weights
