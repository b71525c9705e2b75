"""Scoring features and predictions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def accuracy(predicted: Tensor, labels: Tensor) -> float:
    """The share of right labels, in percent."""
    return 100 * (predicted == labels).float().mean().item()


def few_label_accuracy(
    bank: Tensor,
    bank_labels: Tensor,
    queries: Tensor,
    query_labels: Tensor,
    *,
    per_class: int,
    draws: int,
    generator: torch.Generator,
) -> float:
    """Nearest-neighbour accuracy by cosine, when only `per_class` rows of each class in the bank have labels.

    Which rows those are matters much, so the result is the mean over `draws` random choices.
    """
    classes, counts = bank_labels.unique(return_counts=True)
    if not 1 <= per_class <= counts.min():
        raise ValueError(
            f"per_class must be from 1 to {counts.min()}, the rarest class's size; got {per_class}"
        )
    cosines = F.normalize(queries, dim=1) @ F.normalize(bank, dim=1).T
    members = (bank_labels == classes[:, None]).float()  # (classes, N)
    total = 0.0
    for _ in range(draws):
        labelled = members.multinomial(per_class, generator=generator).flatten()
        total += accuracy(bank_labels[labelled][cosines[:, labelled].argmax(1)], query_labels)
    return total / draws
