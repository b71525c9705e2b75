"""Weighted kNN: the k nearest labelled images vote, each with weight exp(cosine / temperature)."""

import itertools
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

import tilefuse
from tilefuse.evaluation.protocol import Hyperparameters, Problem, Protocol, top_k_classes
from tilefuse.evaluation.splits import Split
from tilefuse.training.monitor import votes

# Ties go to the earliest value, so the usual settings come first.
NEIGHBOURS = (20, 10, 50, 5, 100, 3, 200, 1)
TEMPERATURES = (0.07, 0.03, 0.2, 0.01, 0.003)
_CHUNK_SIZE = 8192  # queries at a time, to bound the (Q, classes) votes


class Knn(Protocol):
    default: ClassVar[Hyperparameters] = {"k": 1, "temperature": 0.07}
    min_validation_size = 10_000

    def __init__(self, encoder: nn.Module, problem: Problem) -> None:
        super().__init__(encoder, problem)
        self.bank, self.queries = problem.features(encoder)

    def tune(self, splits: list[Split]) -> Hyperparameters:
        smallest = min(len(split.train) for split in splits)
        correct = {pair: 0 for pair in itertools.product(NEIGHBOURS, TEMPERATURES) if pair[0] <= smallest}
        for train, val in splits:
            neighbours = self._search(self.bank[val], train)
            target_chunks = self.problem.labels[val].split(_CHUNK_SIZE)
            for (cosines, labels), targets in zip(neighbours, target_chunks, strict=True):
                for k, temperature in correct:
                    tally = votes(cosines[:, :k], labels[:, :k], temperature, self.problem.classes)
                    correct[k, temperature] += int((tally.argmax(1).cpu() == targets).sum())
        k, temperature = max(correct, key=correct.__getitem__)
        return {"k": k, "temperature": temperature}

    def predict(self, rows: Tensor, hyperparameters: Hyperparameters) -> Tensor:
        k, predictions = int(hyperparameters["k"]), []
        for cosines, labels in self._search(self.queries, rows):
            tally = votes(cosines[:, :k], labels[:, :k], hyperparameters["temperature"], self.problem.classes)
            # A small k may vote for fewer than five classes. Rank the rest by their nearest image.
            nearest = torch.full_like(tally, -2).scatter_reduce(1, labels, cosines.double(), "amax")
            predictions.append(top_k_classes(torch.where(tally > 0, tally, nearest - 2)))
        return torch.cat(predictions)

    def _search(self, queries: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each chunk of queries, the cosines (Q, k) and labels (Q, k) of its neighbours among `rows`."""
        device = self.problem.device
        bank, labels = self.bank[rows].to(device), self.problem.labels[rows].to(device)
        for chunk in queries.split(_CHUNK_SIZE):
            cosines, nearest = tilefuse.knn(chunk.to(device), bank, min(max(NEIGHBOURS), len(bank)))
            yield cosines, labels[nearest]
