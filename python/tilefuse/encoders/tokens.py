"""Patch tokens of a timm ViT: position embeddings, features and attention maps."""

import copy
from typing import Any

import torch
from timm.layers import Attention, build_sincos2d_pos_embed
from torch import Tensor

from tilefuse.encoders.hub import HubEncoder


def position_table(grid: tuple[int, int], width: int) -> Tensor:
    """2D sine-cosine position embeddings for a grid of L patches: (L, width)."""
    return build_sincos2d_pos_embed(list(grid), width, device=torch.get_default_device())


def fix_positions(vit: Any) -> None:
    """Replaces the ViT's learned position embeddings by a frozen `position_table`."""
    vit.pos_embed.requires_grad_(False).copy_(_fixed_positions(vit))


def has_fixed_positions(model: Any) -> bool:
    if getattr(model, "pos_embed", None) is None or model.pos_embed.ndim != 3 or model.num_features % 4:
        return False
    return hasattr(model, "num_prefix_tokens") and torch.allclose(
        model.pos_embed, _fixed_positions(model), atol=1e-5
    )


def _fixed_positions(vit: Any) -> Tensor:
    table = position_table(vit.patch_embed.grid_size, vit.num_features)
    positions = torch.zeros_like(vit.pos_embed)  # zero for the class token
    positions[0, -len(table) :] = table
    return positions


def image_and_patch_features(encoder: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the pooled features (B, D) and the last feature map (B, C, h, w), from one pass."""
    if isinstance(encoder, HubEncoder):
        pooled, maps = encoder.features_and_maps(images)
        return pooled, maps[-1]
    if not hasattr(encoder, "forward_head"):
        raise ValueError(f"patch features need a timm or transformers model; got a {type(encoder).__name__}")
    features = encoder.forward_features(images)
    pooled = encoder.forward_head(features)
    if features.ndim == 4:
        channels_last = getattr(encoder, "output_fmt", None) == "NHWC"  # as in Swin
        return pooled, features.movedim(-1, 1) if channels_last else features
    patches = features[:, getattr(encoder, "num_prefix_tokens", 0) :]
    rows = round((patches.shape[1] * images.shape[2] / images.shape[3]) ** 0.5)
    if patches.shape[1] % rows:
        raise ValueError(f"the tokens of a {type(encoder).__name__} are not one grid of patches")
    return pooled, patches.unflatten(1, (rows, -1)).movedim(-1, 1)


@torch.no_grad()
def attention_maps(encoder: Any, images: Tensor) -> Tensor | None:
    """Each head's attention to the patches in the last block, (B, heads, h, w), or None for a convnet.

    The query is the class token. If the encoder pools over tokens, the maps of all queries are averaged.
    """
    layers = [module for module in encoder.modules() if isinstance(module, Attention)]
    if not layers or not hasattr(encoder, "num_prefix_tokens"):  # hierarchical models have no one grid
        return None
    layer, captured = copy.deepcopy(layers[-1]), []
    layer.fused_attn = False  # the fused kernel does not materialise the attention weights
    layer.attn_drop.register_forward_hook(lambda module, inputs, weights: captured.append(weights))
    with layers[-1].register_forward_pre_hook(lambda module, inputs: captured.append(inputs[0])):
        encoder(images)
    layer.forward(captured.pop())
    weights = captured[0][:, :, 0] if encoder.global_pool == "token" else captured[0].mean(2)
    return weights[..., encoder.num_prefix_tokens :].unflatten(-1, encoder.patch_embed.grid_size)
