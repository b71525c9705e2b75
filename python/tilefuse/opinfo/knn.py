"""`knn`. In the benchmark every implementation normalises its inputs inside the timed step.

Results are compared by their cosines and not their indices, since rounding may swap near ties.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core import (
    H100_BFLOAT16,
    H100_FLOAT32,
    Call,
    Case,
    CompileCase,
    Function,
    OpInfo,
    Peer,
    Suite,
    Target,
    eager_peer,
    empty,
    size_one_case,
)
from tilefuse.opinfo.core.peers import EAGER
from tilefuse.opinfo.shared.flops import TOP_K_FLOPS


def knn_call(batch: int = 21, rows: int = 131, width: int = 19, k: int = 5) -> Call:
    """A random call of `tilefuse.knn`, with `queries` (Q, D) and `bank` (N, D).

    Args:
        batch: Q.
        rows: N.
        width: D.
        k: the number of neighbours.

    Example:
        >>> from tilefuse.check import knn_call
        >>> cosines, indices = knn_call(batch=4, k=3)()
        >>> indices.shape
        torch.Size([4, 3])
    """
    return Call("knn", queries=torch.randn(batch, width), bank=torch.randn(rows, width), k=k)


# Benchmark

NEIGHBOURS = 20
CHUNK = 1024  # queries


def chunked(queries: Tensor, bank: Tensor) -> Tensor:
    queries, bank = F.normalize(queries), F.normalize(bank)
    scores = queries.new_empty(min(CHUNK, len(queries)), len(bank))  # reused, to avoid page faults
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
        lambda inputs: (inputs.normal(queries, width), inputs.normal(rows, width)),
        lambda queries, bank: tilefuse.knn(queries, bank, NEIGHBOURS)[0],
        # torch.compile would call the same two kernels.
        [eager_peer(EAGER, chunked), *([] if suite == "cuda" else [Peer("faiss flat", faiss_flat)])],
        flops=2 * queries * rows * width,
        target=target,
    )


# Triton kernels


def launch(
    dtype: torch.dtype, queries: int = 10000, rows: int = 50000, width: int = 512, k: int = 20
) -> None:
    from tilefuse.kernels import knn

    knn.search(empty(queries, width, dtype=dtype), empty(rows, width, dtype=dtype), k, -1)


launch_size_one = partial(launch, queries=1, rows=1, width=1, k=1)
FUSED_KERNELS = "_top_k_kernel", "_unpack_kernel"


INFO = OpInfo(
    name="knn",
    samples={"knn": knn_call},
    differentiable=(),
    interpreter_sizes={"knn": {"batch": 3, "rows": 9, "k": 2}},
    benchmarks=[
        case("quick", 256, 2048),
        case("cpu", 10000, 50000, Target(ratio=1)),
        case("cuda", 50000, 200000),
        case("cuda", 10000, 50000, width=768).in_float32(),
        case("cuda", 10000, 50000, width=768).in_tf32(),
    ],
    sweep={"knn": lambda batch, width: case("cpu", batch, 16 * batch, width=width)},
    growth=lambda n: case("cpu", 1000 * n, 50000),
    compile_cases=[
        CompileCase("benchmark", launch, *H100_BFLOAT16),
        CompileCase("half", launch, (torch.bfloat16, torch.float16), kernels=FUSED_KERNELS),
        CompileCase("tf32", launch, (torch.float32,), tf32=True, kernels=FUSED_KERNELS),
        CompileCase("later_passes", partial(launch, k=128), *H100_BFLOAT16, kernels=("_top_k_kernel",)),
        CompileCase("slabs", partial(launch, k=128), *H100_FLOAT32, kernels=("_select_kernel",)),
        size_one_case(launch_size_one),
        CompileCase("size_one_slabs", launch_size_one, *H100_FLOAT32, frontend_only=True),
    ],
    kernel_flops=TOP_K_FLOPS,
)
