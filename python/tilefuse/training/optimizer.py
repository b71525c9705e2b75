"""Sorts a method's parameters into groups, and makes their optimizer."""

from typing import Any

import torch
from torch import nn

from tilefuse.training.blocks import repeated_blocks
from tilefuse.training.lars import LARS
from tilefuse.training.recipe import Recipe


def create_optimizer(module: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """The first parameter group has the weight matrices, which get weight decay and LARS's trust ratio.

    The second has the biases, normalisation gains, position embeddings and cubics' coefficients, but for
    those that `weight_decay_on` moves to the first. If the recipe sets the encoder apart, such a pair follows
    for each of its rates, with that as `encoder_scale`.
    """
    scales = _encoder_scales(module, recipe)
    groups: dict[tuple[bool, float | None], list[nn.Parameter]] = {(True, None): [], (False, None): []}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            is_matrix = _is_decayed(name, parameter, recipe.weight_decay_on)
            groups.setdefault((is_matrix, scales.get(parameter)), []).append(parameter)
    options: list[dict[str, Any]] = [
        {
            "params": parameters,
            "weight_decay": recipe.weight_decay if is_matrix else 0.0,
            "matrices": is_matrix,
            "encoder_scale": scale,
        }
        for (is_matrix, scale), parameters in groups.items()
    ]
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(options, recipe.learning_rate, recipe.betas, fused=True)
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(
            options, recipe.learning_rate, recipe.momentum, nesterov=recipe.nesterov, foreach=True
        )
    return LARS([x | {"adapt": x["matrices"]} for x in options], recipe.learning_rate, recipe.momentum)


def _is_decayed(name: str, parameter: nn.Parameter, which: str) -> bool:
    if which == "embeddings":
        return name.endswith("_token") or (parameter.ndim > 1 and not name.endswith("bias"))
    return which == "all" or (name.endswith("weight") and parameter.ndim > 1)


def _encoder_scales(module: Any, recipe: Recipe) -> dict[nn.Parameter, float]:
    """Layer-wise decay. A parameter outside the blocks goes with the block before it, or with the stem."""
    if (recipe.freeze_encoder, recipe.encoder_lr_scale, recipe.layer_decay, recipe.patch_embed_lr_scale) == (
        0,
        1,
        1,
        1,
    ):
        return {}
    encoder = module.encoder if hasattr(module, "encoder") else module.trained_encoder()
    blocks = repeated_blocks(encoder)
    depths = {x: depth for depth, block in enumerate(blocks, 1) for x in block.parameters()}
    scales, depth = {}, 0
    for name, parameter in encoder.named_parameters():
        depth = depths.get(parameter, depth)
        scales[parameter] = recipe.encoder_lr_scale * recipe.layer_decay ** (len(blocks) - depth)
        if name.startswith("patch_embed."):
            scales[parameter] *= recipe.patch_embed_lr_scale
    return scales
