"""The nearest rows by cosine: unit rows, then a running top-k."""

from torch import Tensor

from tilefuse.kernels.top_k import best_keys, scores_and_indices
from tilefuse.kernels.unit_rows import empty_units, normalize_into


def search(queries: Tensor, bank: Tensor, k: int, own_start: int) -> tuple[Tensor, Tensor]:
    units = empty_units(queries, len(queries)), empty_units(bank, len(bank))
    normalize_into((queries, bank), units)
    return scores_and_indices(best_keys(*units, k, own_start))
