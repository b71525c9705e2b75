"""A network's repeated blocks: the units that are compiled, checkpointed and sharded."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tilefuse.utils.snapshots import BufferSnapshot

Forward = Callable[..., Any]
_BLOCK_NAME = re.compile("Block|Bottleneck|Residual|coderLayer")


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules whose class is named as the blocks of timm, torch and transformers are."""
    blocks = []
    for child in module.children():
        is_container = isinstance(child, nn.Sequential | nn.ModuleList)
        kind = type(child)
        is_layer = kind.__module__.startswith("transformers.") and kind.__name__.endswith("Layer")
        is_block = not is_container and (is_layer or _BLOCK_NAME.search(kind.__name__))
        blocks += [child] if is_block and any(True for _ in child.parameters()) else repeated_blocks(child)
    return list(dict.fromkeys(blocks))


@contextlib.contextmanager
def wrapped_blocks(blocks: list[nn.Module], wrap: Callable[[nn.Module, Forward], Forward]) -> Iterator[None]:
    """Replaces each block's `forward` for a while. Its hooks and its state_dict stay as they are."""
    previous = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        block.forward = wrap(block, block.forward)
    try:
        yield
    finally:
        for block, forward in zip(blocks, previous, strict=True):
            if forward is None:
                del block.forward
            else:
                block.forward = forward


def with_activation_checkpointing(block: nn.Module, forward: Forward) -> Forward:
    """Saves only the block's inputs, and runs it again in the backward pass."""

    @contextlib.contextmanager
    def buffers_preserved() -> Iterator[None]:  # or BatchNorm would count each batch twice
        snapshot = BufferSnapshot(block.modules())
        try:
            yield
        finally:
            snapshot.restore()

    checkpointed = functools.partial(
        checkpoint,
        forward,
        use_reentrant=False,
        context_fn=lambda: (contextlib.nullcontext(), buffers_preserved()),
    )
    return lambda *args, **kwargs: (checkpointed if torch.is_grad_enabled() else forward)(*args, **kwargs)
