"""A vote of the k nearest labelled images, each with the weight exp(cosine / temperature)."""

import itertools
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor, nn

import tilefuse
from tilefuse.evaluation.protocol import Choice, Problem, Protocol, guesses
from tilefuse.evaluation.splits import Split

# Of settings that tie, the first wins, so the usual ones lead.
NEIGHBOURS = (20, 10, 50, 5, 100, 3, 200, 1)
TEMPERATURES = (0.07, 0.03, 0.2, 0.01, 0.003)
_QUERIES = 8192  # at a time, to bound the (Q, classes) votes


class Knn(Protocol):
    default: ClassVar[Choice] = {"k": 1, "temperature": 0.07}
    enough = 10_000

    def __init__(self, encoder: nn.Module, problem: Problem) -> None:
        super().__init__(encoder, problem)
        self.bank, self.queries = problem.features(encoder)

    def choose(self, splits: list[Split]) -> Choice:
        smallest = min(len(split.fit) for split in splits)
        right = {pair: 0 for pair in itertools.product(NEIGHBOURS, TEMPERATURES) if pair[0] <= smallest}
        for fit, held in splits:
            truths = self.problem.labels[held].split(_QUERIES)
            for (cosines, labels), truth in zip(self._search(self.bank[held], fit), truths, strict=True):
                for k, temperature in right:
                    tally = votes(cosines[:, :k], labels[:, :k], temperature, self.problem.classes)
                    right[k, temperature] += int((tally.argmax(1).cpu() == truth).sum())
        k, temperature = max(right, key=right.__getitem__)
        return {"k": k, "temperature": temperature}

    def predict(self, rows: Tensor, choice: Choice) -> Tensor:
        k, found = int(choice["k"]), []
        for cosines, labels in self._search(self.queries, rows):
            tally = votes(cosines[:, :k], labels[:, :k], choice["temperature"], self.problem.classes)
            # A small k names fewer than five classes. The others follow, ordered by their nearest images.
            nearest = torch.full_like(tally, -2).scatter_reduce(1, labels, cosines.double(), "amax")
            found.append(guesses(torch.where(tally > 0, tally, nearest - 2)))
        return torch.cat(found)

    def _search(self, queries: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The cosines and labels of the nearest of these rows, for each chunk of queries."""
        device = self.problem.device
        bank, labels = self.bank[rows].to(device), self.problem.labels[rows].to(device)
        for chunk in queries.split(_QUERIES):
            cosines, nearest = tilefuse.knn(chunk.to(device), bank, min(max(NEIGHBOURS), len(bank)))
            yield cosines, labels[nearest]


def votes(cosines: Tensor, labels: Tensor, temperature: float, classes: int) -> Tensor:
    """(Q, k) best first, (Q, k) -> (Q, classes). In float64, where no weight underflows."""
    weights = ((cosines - cosines[:, :1]).double() / temperature).exp()
    return weights.new_zeros(len(weights), classes).scatter_add_(1, labels, weights)
