import torch
from torch import Tensor

from tilefuse.reference.patches import patchify
from tilefuse.reference.precision import widen


def masked_mse(
    prediction: Tensor, images: Tensor, mask: Tensor, *, patch_size: int, norm_pix: bool = False
) -> Tensor:
    """MAE's loss from whole tensors. See `tilefuse.masked_mse`."""
    hidden = mask.bool()[..., None]
    # Selected, not multiplied by the mask: a NaN in a visible patch must not reach the loss.
    prediction = torch.where(hidden, widen(prediction), 0)
    target = torch.where(hidden, widen(patchify(images, patch_size)), 0)
    if norm_pix:
        target = (target - target.mean(-1, keepdim=True)) / (target.var(-1, keepdim=True) + 1e-6).sqrt()
    return (prediction - target).square().mean(-1).sum() / hidden.sum().clamp(min=1)
