"""Batches of tensors that are already in memory."""

from collections.abc import Iterator

import torch

from tilefuse.methods.base import Batch
from tilefuse.utils.checks import check_integer


def shuffled_batches(data: Batch, batch_size: int, generator: torch.Generator) -> Iterator[Batch]:
    """Yields batches without end, reshuffled each epoch. An epoch's incomplete last batch is dropped.

    Args:
        data: tensors (N, ...), such as inputs and labels. A batch has the same rows of each.
        batch_size: rows in a batch, at most N.
        generator: draws each epoch's order.

    Example:
        >>> import torch
        >>> from tilefuse.training import shuffled_batches
        >>> data = torch.rand(10, 3), torch.arange(10)
        >>> inputs, labels = next(shuffled_batches(data, 4, torch.Generator()))
        >>> inputs.shape, labels.shape
        (torch.Size([4, 3]), torch.Size([4]))
    """
    check_integer("batch_size", batch_size, least=1)
    count = len(data[0])
    if any(len(tensor) != count for tensor in data):
        raise ValueError(f"the tensors must have equally many rows; got {[len(tensor) for tensor in data]}")
    if batch_size > count:
        raise ValueError(f"batch_size is {batch_size}, but there are only {count} samples")
    while True:
        order = torch.randperm(count, generator=generator, device=generator.device)
        for rows in order[: count - count % batch_size].split(batch_size):
            yield tuple(tensor[rows] for tensor in data)
