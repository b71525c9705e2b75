import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, detached
from tilefuse.utils.checks import check_integer
from tilefuse.utils.distributed import all_reduce_logsumexp


def sinkhorn(
    logits: Tensor,
    *,
    temperature: float | Tensor = 0.05,
    iterations: int = 3,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """The Sinkhorn-Knopp assignment of samples to prototypes, as in SwAV and DINOv2.

    This is `(logits / temperature).exp()` with its columns, then its rows, normalised `iterations` times.
    It works in log space, so it cannot overflow. There is no gradient.

    Paper: Caron et al., 2020, "Unsupervised Learning of Visual Features by Contrasting Cluster
    Assignments".

    Args:
        logits: (B, K), each sample's scores for the K prototypes.
        temperature: a number from 1e-30 to 1e30, or a positive, finite tensor of one element.
            SwAV calls it epsilon.
        iterations: at least 1.
        group: a process group. The samples of all its ranks are balanced together, and their batch sizes
            may differ.

    Returns:
        (B, K) in float32 (float64 for float64 inputs). Each row sums to 1, and each column's sum tends
        to B / K.

    Example:
        >>> import torch, tilefuse
        >>> assignment = tilefuse.sinkhorn(torch.randn(6, 3), temperature=1.0, iterations=50)
        >>> assignment.sum(0).round(decimals=2)
        tensor([2., 2., 2.])
    """
    temperature, backend = _check_and_choose("sinkhorn", logits, temperature, iterations)
    if backend == "reference":
        return reference.sinkhorn(logits, temperature=temperature, iterations=iterations, group=group)
    logits = detached(logits)
    if group is None:
        return _balance(logits, temperature, iterations, backend)
    offsets, _ = _offsets(logits, temperature, iterations, group, backend)
    return _assign(logits, offsets, temperature, backend)


def sinkhorn_center(
    logits: Tensor,
    *,
    temperature: float | Tensor = 0.05,
    iterations: int = 3,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """The centre with which `((logits - center) / temperature).softmax(-1)` is `sinkhorn(logits)`.

    As the `center` of `dino_loss` or `ibot_loss`, with the same `teacher_temperature`, it gives DINOv2's
    Sinkhorn-Knopp teacher without storing the assignment. There is no gradient.

    Paper: Oquab et al., 2024, "DINOv2: Learning Robust Visual Features without Supervision".

    Args:
        logits: (B, K), each sample's scores for the K prototypes.
        temperature: a number from 1e-30 to 1e30, or a positive, finite tensor of one element.
            SwAV calls it epsilon.
        iterations: at least 1.
        group: a process group. The samples of all its ranks are balanced together, and their batch sizes
            may differ.

    Returns:
        (K,) in float32 (float64 for float64 inputs).

    Example:
        >>> import torch, tilefuse
        >>> logits = torch.randn(6, 3) / 10
        >>> center = tilefuse.sinkhorn_center(logits, temperature=0.05)
        >>> torch.allclose(((logits - center) / 0.05).softmax(-1), tilefuse.sinkhorn(logits), atol=1e-5)
        True
    """
    temperature, backend = _check_and_choose("sinkhorn_center", logits, temperature, iterations)
    if backend == "reference":
        return reference.sinkhorn_center(logits, temperature=temperature, iterations=iterations, group=group)
    if backend == "triton" and group is None:
        return _center(detached(logits), temperature, iterations, backend)
    offsets, common = _offsets(detached(logits), temperature, iterations, group, backend)
    return (offsets.sum(0) + common) * temperature


def _check_and_choose(
    op: str, logits: Tensor, temperature: float | Tensor, iterations: int
) -> tuple[Tensor, str]:
    checks.Arguments().floats("logits", logits, "B", "K")
    check_integer("iterations", iterations, least=1)
    return detached(checks.temperature(temperature, logits)), backends.choose(op, logits)


def _offsets(
    logits: Tensor,
    temperature: Tensor,
    iterations: int,
    group: "torch.distributed.ProcessGroup | None",
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The log-space column offsets (2, K), of the first iteration and of the rest, and a scalar common part.

    The first offsets are as large as the logits, and the common part grows by about log(B / K) per
    iteration. Adding either to the rest would round it away, and a softmax ignores the common part.
    """
    first = all_reduce_logsumexp(_column_logsumexp(logits, None, temperature, backend), group)
    rest, means = torch.zeros_like(first), [first.new_zeros(())]
    for _ in range(iterations - 1):
        log_sums = all_reduce_logsumexp(
            _column_logsumexp(logits, torch.stack([first, rest]), temperature, backend), group
        )
        means.append(log_sums.mean().nan_to_num(0, 0, 0))
        rest = rest + (log_sums - means[-1])
    return torch.stack([first, rest]), torch.stack(means).sum()


# All iterations in one operator, for when no collective is needed between them.
_balance = Kernel(
    "sinkhorn(Tensor logits, Tensor temperature, SymInt iterations, str backend) -> Tensor",
    "sinkhorn.balance",
    lambda logits, temperature, iterations, backend: logits.new_empty(logits.shape, dtype=torch.float32),
)
# Likewise for the centre. Triton only: there, each further operator would cost a launch.
_center = Kernel(
    "sinkhorn_center(Tensor logits, Tensor temperature, SymInt iterations, str backend) -> Tensor",
    "sinkhorn.center",
    lambda logits, temperature, iterations, backend: logits.new_empty(logits.shape[1], dtype=torch.float32),
)
# log(column sums), (K,): of exp(logits / temperature) without offsets, and with them of the assignment.
_column_logsumexp = Kernel(
    "sinkhorn_columns(Tensor logits, Tensor? offsets, Tensor temperature, str backend) -> Tensor",
    "sinkhorn.column_logs",
    lambda logits, offsets, temperature, backend: logits.new_empty(logits.shape[1], dtype=torch.float32),
)
# The assignment: softmax(logits / temperature - offsets[0] - offsets[1]).
_assign = Kernel(
    "sinkhorn_assign(Tensor logits, Tensor offsets, Tensor temperature, str backend) -> Tensor",
    "sinkhorn.assign",
    lambda logits, offsets, temperature, backend: logits.new_empty(logits.shape, dtype=torch.float32),
)
