"""Finds an encoder's blocks, which the `layers` protocol probes and the `freeze` option counts."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tilefuse.encoders.batch_norm import freeze_statistics
from tilefuse.utils.private_apis import BATCH_NORM

_BRANCH = re.compile(r"^branches\.\w+\.")  # a channel encoder's block spans all its branches


@dataclass(frozen=True)
class Block:
    """The layers between two consecutive feature maps of timm's `forward_intermediates`."""

    name: str
    index: int  # of its output, in `forward_intermediates`
    shape: tuple[int, ...]  # of its output: (C, h, w)
    stride: int
    parameters: tuple[str, ...]
    norms: tuple[str, ...]  # the names of its BatchNorm modules


def find_blocks(encoder: nn.Module, size: int) -> list[Block]:
    """Splits any architecture into blocks, by walking the autograd graph of a `size`×`size` input.

    A block owns the parameters that its feature map depends on and no earlier map does. Stages without
    parameters are skipped.
    """
    if not hasattr(encoder, "forward_intermediates"):
        raise ValueError(
            f"the encoder ({type(encoder).__name__}) has no forward_intermediates to give its blocks' maps, "
            "as timm's convnets and ViTs have"
        )
    model: Any = copy.deepcopy(encoder).eval().requires_grad_()
    names = {parameter: name for name, parameter in model.named_parameters()}
    norms: dict[Any, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, BATCH_NORM):
            module.register_forward_hook(
                lambda _, __, output, name=name: norms.update({output.grad_fn: name})
            )
    with torch.enable_grad():
        maps = model.forward_intermediates(
            next(iter(names)).new_zeros(1, 3, size, size), intermediates_only=True
        )
    feature_info = getattr(model, "feature_info", None)
    has_info = feature_info is not None and len(feature_info) == len(maps)

    blocks: list[Block] = []
    seen: set[Any] = set()
    for index, features in enumerate(maps):
        nodes = _new_ancestors(features, seen)
        if parameters := tuple(
            names[node.variable] for node in nodes if getattr(node, "variable", None) in names
        ):
            info = feature_info[index] if feature_info is not None and has_info else {}
            name = _BRANCH.sub("", info.get("module") or f"map {index}")
            stride = info.get("reduction") or round(size / features.shape[-1])
            block_norms = tuple(norms[node] for node in nodes if node in norms)
            blocks.append(Block(name, index, tuple(features.shape[1:]), stride, parameters, block_norms))
    return blocks


def _new_ancestors(tensor: Tensor, seen: set[Any]) -> list[Any]:
    """The autograd nodes behind `tensor` that are not yet in `seen`, to which they are added."""
    found, pending = [], [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            found.append(node)
            pending += [parent for parent, _ in node.next_functions]
    return found


def block_maps(encoder: Any, images: Tensor, blocks: Sequence[Block], *, norm: bool = False) -> list[Tensor]:
    """Each block's feature map (B, C, h, w). Later blocks are not run. `norm` applies a ViT's final norm."""
    indices = [block.index for block in blocks]
    return encoder.forward_intermediates(images, indices, norm=norm, stop_early=True, intermediates_only=True)


def first_blocks(blocks: list[Block], count: int) -> list[Block]:
    if count > len(blocks):
        names = ", ".join(block.name for block in blocks)
        raise ValueError(f"freeze is {count}, but the encoder has {len(blocks)} blocks: {names}")
    return blocks[:count]


def freeze_blocks(encoder: nn.Module, blocks: Sequence[Block]) -> None:
    """Freezes the blocks' parameters and BatchNorm statistics, even in training mode."""
    for block in blocks:
        for name in block.parameters:
            encoder.get_parameter(name).requires_grad_(False)
        for name in block.norms:
            freeze_statistics(encoder.get_submodule(name))
