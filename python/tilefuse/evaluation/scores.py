"""Accuracy metrics on predictions and on features."""

import torch
import torch.nn.functional as F
from torch import Tensor


def accuracy(predicted: Tensor, labels: Tensor) -> float:
    """The percentage of correct predictions.

    Args:
        predicted: The predicted classes (N,).
        labels: The true classes (N,).

    Example:
        >>> import torch
        >>> from tilefuse.evaluation import accuracy
        >>> accuracy(torch.tensor([0, 1, 2, 2]), torch.tensor([0, 1, 2, 0]))
        75.0
    """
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
    """Few-shot 1-nearest-neighbour accuracy by cosine similarity, in percent.

    Only `per_class` random rows of each class in the bank count as labelled. The score depends heavily on
    which, so it is averaged over `draws` random choices.

    Args:
        bank: The training features (N, D).
        bank_labels: Their classes (N,).
        queries: The test features (Q, D).
        query_labels: Their classes (Q,).
        per_class: The labelled rows per class, up to the size of the rarest class.
        draws: The number of random choices to average over.
        generator: The source of randomness, on the bank's device.

    Example:
        >>> import torch
        >>> from tilefuse.evaluation import few_label_accuracy
        >>> labels = torch.arange(40) % 4
        >>> x = torch.eye(4)[labels] + 0.05 * torch.randn(40, 4)  # four tight clusters
        >>> few_label_accuracy(
        ...     x[:20], labels[:20], x[20:], labels[20:], per_class=1, draws=5, generator=torch.Generator()
        ... )
        100.0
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
