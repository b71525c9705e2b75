"""The patches of a timm ViT: their positions, their features and the attention paid to them."""

import copy
from typing import Any

import torch
from timm.layers import Attention, build_sincos2d_pos_embed
from torch import Tensor


def position_table(grid: tuple[int, int], width: int) -> Tensor:
    """Sines and cosines of each patch's row and column, (L, width)."""
    return build_sincos2d_pos_embed(list(grid), width, device=torch.get_default_device())


def fix_positions(vit: Any) -> None:
    """Replaces the learnt positions by the `position_table`, which does not train."""
    vit.pos_embed.requires_grad_(False).copy_(_fixed_positions(vit))


def has_fixed_positions(model: Any) -> bool:
    if getattr(model, "pos_embed", None) is None or model.pos_embed.ndim != 3 or model.num_features % 4:
        return False
    return hasattr(model, "num_prefix_tokens") and torch.allclose(
        model.pos_embed, _fixed_positions(model), atol=1e-5
    )


def _fixed_positions(vit: Any) -> Tensor:
    table = position_table(vit.patch_embed.grid_size, vit.num_features)
    positions = torch.zeros_like(vit.pos_embed)  # the class token has no place
    positions[0, -len(table) :] = table
    return positions


def image_and_patch_features(encoder: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """`encoder(images)` (B, D) and its map of features (B, D, h, w), of a ViT or a convnet."""
    features = encoder.forward_features(images)
    pooled = encoder.forward_head(features)
    if features.ndim == 4:
        return pooled, features
    patches = features[:, encoder.num_prefix_tokens :]
    return pooled, patches.unflatten(1, encoder.patch_embed.grid_size).movedim(-1, 1)


@torch.no_grad()
def attention_maps(encoder: Any, images: Tensor) -> Tensor | None:
    """Each head's attention to the patches in the last block, (B, heads, h, w); None for a convnet.

    It is the class token's, or the mean of all tokens' where the encoder pools them.
    """
    layers = [module for module in encoder.modules() if isinstance(module, Attention)]
    if not layers:
        return None
    layer, seen = copy.deepcopy(layers[-1]), []
    layer.fused_attn = False  # the fused kernel never forms the weights
    layer.attn_drop.register_forward_hook(lambda module, inputs, weights: seen.append(weights))
    with layers[-1].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0])):
        encoder(images)
    layer.forward(seen.pop())
    weights = seen[0][:, :, 0] if encoder.global_pool == "token" else seen[0].mean(2)
    return weights[..., encoder.num_prefix_tokens :].unflatten(-1, encoder.patch_embed.grid_size)
