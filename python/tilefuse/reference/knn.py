from torch import Tensor

from tilefuse.reference.precision import unit_rows, widen


def knn(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The top k of the whole matrix of cosines. See `tilefuse.knn`."""
    return best_first(widen(unit_rows(queries.detach()) @ unit_rows(bank.detach()).T), k)


def best_first(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k)` with a rule for ties: the lower index comes first."""
    values, indices = scores.sort(dim=-1, descending=True, stable=True)
    return values[..., :k].contiguous(), indices[..., :k].contiguous()
