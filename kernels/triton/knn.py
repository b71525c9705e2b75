"""The nearest rows by cosine: normalises both sides, then takes the top-k of their products."""

from torch import Tensor

from tilefuse.backends.tuning.designs import designs
from tilefuse.kernels import top_k, top_k_slabs
from tilefuse.kernels.top_k_keys import scores_and_indices
from tilefuse.kernels.unit_rows import empty_units, normalize_into

_designs = designs("knn")(top_k_slabs.design_costs)


def search(queries: Tensor, bank: Tensor, k: int, own_start: int) -> tuple[Tensor, Tensor]:
    units = empty_units(queries, len(queries)), empty_units(bank, len(bank))
    normalize_into((queries, bank), units)
    if _designs(queries, len(queries), *bank.shape)[0] == "slabs":
        return scores_and_indices(top_k_slabs.best_keys(*units, k, own_start))
    return scores_and_indices(top_k.best_keys(*units, k, own_start))
