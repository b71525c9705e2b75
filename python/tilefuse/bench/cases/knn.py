"""Every contender gets rows of any length, and normalises them within its step.

They are compared by their cosines, since rounding may swap rows that nearly tie.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Suite, Target
from tilefuse.bench.peers import EAGER, Function, Peer, plain

NEIGHBOURS = 20
CHUNK = 1024  # queries


def chunked(queries: Tensor, bank: Tensor) -> Tensor:
    queries, bank = F.normalize(queries), F.normalize(bank)
    scores = queries.new_empty(min(CHUNK, len(queries)), len(bank))  # reused, since fresh pages are slow
    best = [torch.mm(x, bank.T, out=scores[: len(x)]).topk(NEIGHBOURS).values for x in queries.split(CHUNK)]
    return torch.cat(best)


def faiss_flat(queries: Tensor, bank: Tensor) -> Function:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())

    def search(queries: Tensor, bank: Tensor) -> Tensor:
        # IndexFlatIP's search, without its copy of the bank.
        rows = F.normalize(queries).numpy(), F.normalize(bank).numpy()
        return torch.from_numpy(faiss.knn(*rows, NEIGHBOURS, faiss.METRIC_INNER_PRODUCT)[0])

    return search


def case(suite: Suite, queries: int, rows: int, target: Target | None = None, width: int = 512) -> Case:
    return Case(
        "knn",
        f"Q={queries} N={rows} D={width} k={NEIGHBOURS}",
        suite,
        lambda draw: (draw.normal(queries, width), draw.normal(rows, width)),
        lambda queries, bank: tilefuse.knn(queries, bank, NEIGHBOURS)[0],
        # torch.compile would call the same two kernels.
        [plain(EAGER, chunked), *([] if suite == "cuda" else [Peer("faiss flat", faiss_flat)])],
        flops=2 * queries * rows * width,
        target=target,
    )


CASES = [
    case("quick", 256, 2048),
    case("cpu", 10000, 50000, Target(ratio=1)),
    case("cuda", 50000, 200000),
    case("cuda", 10000, 50000, width=768).in_float32(),
    case("cuda", 10000, 50000, width=768).in_tf32(),
]
