import torch.nn.functional as F
from torch import Tensor

from tilefuse.reference.gather_tokens import gather_tokens
from tilefuse.reference.patches import patch_grid


def embed_visible(
    images: Tensor, weight: Tensor, bias: Tensor | None, keep: Tensor, position: Tensor | None = None
) -> Tensor:
    """A linear layer on the kept patches. See `tilefuse.embed_visible`."""
    patches = patch_grid(images, weight.shape[-1]).flatten(2)  # (B, L, C*P*P)
    tokens = F.linear(gather_tokens(patches, keep), weight.flatten(1), bias)
    return tokens if position is None else tokens + position[keep]
