"""Converts masks and keypoints to soft labels on the feature grid, and back."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tilefuse.evaluation.dense.upsampling import upsampled_argmax

_VOTE_RADIUS = 2  # votes count within this many cells of the strongest one
_MIN_WEIGHT = 0.05  # below this, the keypoint is not found and keeps its last position


def mask_to_soft_labels(mask: np.ndarray, ids: list[int], grid: tuple[int, int]) -> Tensor:
    """A mask (H, W) -> (h, w, len(ids)): the fraction of each cell that each id covers."""
    planes = (Image.fromarray((mask == object_id).astype(np.float32)) for object_id in ids)
    fractions = [np.asarray(x.resize(grid[::-1], Image.Resampling.BOX)) for x in planes]
    return torch.from_numpy(np.stack(fractions, -1))


def soft_labels_to_mask(soft_labels: Tensor, ids: list[int], size: tuple[int, int]) -> np.ndarray:
    """Soft labels (h, w, len(ids)) -> the best id at each pixel, uint8 (H, W). `size` is (W, H)."""
    return np.array(ids, np.uint8)[upsampled_argmax(soft_labels.movedim(-1, 0), size[::-1]).cpu().numpy()]


def keypoints_to_votes(points: Tensor, grid: tuple[int, int]) -> Tensor:
    """Keypoints (K, 2), as x and y in cells -> votes (h, w, 3K).

    Each cell holds (weight, weight * dx, weight * dy) per keypoint: (dx, dy) is the offset to the keypoint,
    and the weight is a Gaussian of its length. Propagating the offsets gives sub-cell precision.
    """
    offsets = points - _cells(grid, points.device)
    squared_distances = offsets.square().sum(-1, keepdim=True)
    weights = torch.exp((squared_distances.amin((0, 1)) - squared_distances) / 2)
    weights = weights.where(weights > 1e-6, 0)  # subnormal numbers are slow
    return torch.cat([weights, weights * offsets], -1).flatten(2)


def votes_to_keypoints(votes: Tensor, first_votes: Tensor, previous: Tensor) -> Tensor:
    """Votes (h, w, 3K) -> keypoints (K, 2) in cells: the weighted mean near the strongest vote.

    `votes` locate the region, and `first_votes`, propagated from the first frame alone, are added there.
    Without them a slow keypoint would stick to its cell, which is its best match in every recent frame.
    """
    cells = _cells((votes.shape[0], votes.shape[1]), votes.device)
    max_weights, best_cells = votes[..., ::3].flatten(0, 1).max(0)
    near = (cells - cells.flatten(0, 2)[best_cells]).abs().amax(-1, keepdim=True) <= _VOTE_RADIUS
    weights, offsets = ((votes + first_votes).unflatten(2, (-1, 3)) * near).split([1, 2], -1)
    points = (weights * cells + offsets).sum((0, 1)) / weights.sum((0, 1))
    return points.where(max_weights[:, None] >= _MIN_WEIGHT, previous)


def _cells(grid: tuple[int, int], device: torch.device) -> Tensor:
    """Each cell's x and y, (h, w, 1, 2)."""
    rows, columns = (torch.arange(count, dtype=torch.float32, device=device) for count in grid)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)[:, :, None]
