import torch
from torch import Tensor


def scatter_tokens(
    visible: Tensor, keep: Tensor, mask_token: Tensor, length: int, position: Tensor | None = None
) -> Tensor:
    """The whole sequence by `torch.scatter`. See `tilefuse.scatter_tokens`."""
    batch, _, width = visible.shape
    dtype = torch.promote_types(visible.dtype, mask_token.dtype)
    hidden = mask_token.to(dtype).expand(batch, length, width)
    tokens = hidden.scatter(1, keep[..., None].expand(-1, -1, width), visible.to(dtype))
    return tokens if position is None else tokens + position
