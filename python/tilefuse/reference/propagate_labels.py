import torch
from torch import Tensor

from tilefuse.reference.knn import best_first
from tilefuse.reference.precision import widen


def propagate_labels(
    reference: Tensor,
    target: Tensor,
    labels: Tensor,
    *,
    temperature: float | Tensor = 0.1,
    top_k: int = 5,
    radius: int | None = 12,
) -> Tensor:
    """Labels from the whole matrix of scores. See `tilefuse.propagate_labels`."""
    frames, height, width, _ = reference.shape
    positions = torch.arange(height * width, device=target.device)
    rows, columns = positions // width, positions % width
    distances = torch.maximum((rows[:, None] - rows).abs(), (columns[:, None] - columns).abs())
    inside = (distances <= (height + width if radius is None else radius)).repeat(1, frames)  # (HW, FHW)

    scores = widen(target.flatten(0, 1) @ reference.flatten(0, 2).T)
    best, sources = best_first(scores.where(inside, -torch.inf), top_k)
    copied = widen(labels.flatten(0, 2)[sources]).where(inside.gather(1, sources)[..., None], 0)
    mixed = ((best / temperature).softmax(1)[..., None] * copied).sum(1)
    return mixed.unflatten(0, (height, width)).to(labels.dtype).detach()
