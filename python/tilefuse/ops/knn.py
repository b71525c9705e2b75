from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, detached
from tilefuse.utils.checks import check_integer
from tilefuse.utils.dtypes import matmul_operands


def knn(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Exact k-nearest-neighbour search by cosine similarity, without storing the (Q, N) matrix.

    This is `(F.normalize(queries) @ F.normalize(bank).T).topk(k)`, with no gradient. Of equal cosines the
    lower index comes first. As in `topk`, NaN comes before every number. On a GPU it works within
    `memory_budget`, and in exact float32 duplicate rows get equal cosines only as far as cuBLAS gives them.

    Args:
        queries: (Q, D).
        bank: (N, D), in the dtype of `queries`.
        k: from 1 to N.

    Returns:
        The cosines (Q, k) in float32 (float64 for float64 inputs), and the int64 indices (Q, k) of
        their rows in `bank`, best first.

    Example:
        >>> import torch, tilefuse
        >>> bank = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]])
        >>> cosines, indices = tilefuse.knn(torch.tensor([[3.0, 4.0]]), bank, k=2)
        >>> cosines, indices
        (tensor([[0.8000, 0.6000]]), tensor([[1, 0]]))
    """
    arguments = checks.Arguments()
    arguments.floats("queries", queries, "Q", "D")
    arguments.floats("bank", bank, "N", "D")
    check_integer("k", k, least=1)
    if k > bank.shape[0]:
        raise ValueError(f"k is {k}, but bank has only {bank.shape[0]} rows")
    queries, bank = matmul_operands(queries=detached(queries), bank=detached(bank))

    backend = backends.choose("knn", queries, bank)
    if backend == "reference":
        return reference.knn(queries, bank, k)
    return search(queries, bank, k, -1, backend)


def _fake(queries: Tensor, bank: Tensor, k: int, *_: Any) -> Any:
    shape = queries.shape[0], k
    return queries.new_empty(shape, dtype=torch.float32), queries.new_empty(shape, dtype=torch.int64)


# With `own_start` >= 0, query i is row own_start + i of the bank, which is excluded. Then k < N.
search = Kernel(
    "knn(Tensor queries, Tensor bank, SymInt k, SymInt own_start, str backend) -> (Tensor, Tensor)",
    "knn.search",
    _fake,
)
