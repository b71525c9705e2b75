from typing import Any

import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, constant
from tilefuse.utils.checks import check_integer
from tilefuse.utils.dtypes import matmul_operands


def knn(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`(F.normalize(queries) @ F.normalize(bank).T).topk(k)`, in bounded memory, and with no gradient.

    Args:
        queries: (Q, D).
        bank: (N, D).
        k: from 1 to N.

    Returns:
        The cosines (Q, k) in float32 (float64 for float64 inputs), and their rows in the bank (Q, k), best
        first. Of equal cosines the lower row comes first. As in `topk`, a NaN comes before every number.
    """
    arguments = checks.Arguments()
    arguments.floats("queries", queries, "Q", "D")
    arguments.floats("bank", bank, "N", "D")
    check_integer("k", k, least=1)
    if k > bank.shape[0]:
        raise ValueError(f"k is {k}, but bank has only {bank.shape[0]} rows")
    queries, bank = matmul_operands(queries=constant(queries), bank=constant(bank))

    backend = backends.choose("knn", queries, bank)
    if backend == "reference":
        return reference.knn(queries, bank, k)
    return search(queries, bank, k, -1, backend)


def _fake(queries: Tensor, bank: Tensor, k: int, *_: Any) -> Any:
    shape = queries.shape[0], k
    return queries.new_empty(shape, dtype=torch.float32), queries.new_empty(shape, dtype=torch.int64)


# Unless `own_start` is negative, query i is row own_start + i of the bank and passes over it. Then k < N.
search = Kernel(
    "knn(Tensor queries, Tensor bank, SymInt k, SymInt own_start, str backend) -> (Tensor, Tensor)",
    "knn.search",
    _fake,
)
