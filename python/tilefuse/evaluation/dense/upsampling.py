"""Turns low-resolution class scores into a class for each pixel."""

import torch
import torch.nn.functional as F
from torch import Tensor


def upsampled_argmax(scores: Tensor, size: tuple[int, int]) -> Tensor:
    """The argmax (H, W) of scores (C, h, w) upsampled bilinearly, one class at a time to save memory."""
    best, classes = scores.new_full(size, -torch.inf), scores.new_zeros(size, dtype=torch.int64)
    for class_id, plane in enumerate(scores):
        upsampled = F.interpolate(plane[None, None], size, mode="bilinear")[0, 0]
        classes.masked_fill_(upsampled > best, class_id)
        best = torch.maximum(best, upsampled)
    return classes
