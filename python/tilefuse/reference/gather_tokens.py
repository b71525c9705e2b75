from torch import Tensor


def gather_tokens(tokens: Tensor, keep: Tensor, position: Tensor | None = None) -> Tensor:
    """The kept tokens by `torch.gather`. See `tilefuse.gather_tokens`."""
    visible = tokens.gather(1, keep[..., None].expand(-1, -1, tokens.shape[2]))
    return visible if position is None else visible + position[keep]
