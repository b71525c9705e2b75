import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.distributed import log_total
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel


def sinkhorn(
    logits: Tensor,
    *,
    temperature: float | Tensor = 0.05,
    iterations: int = 3,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """`(logits / temperature).exp()` with its columns, then its rows, normalised `iterations` times.

    The Sinkhorn-Knopp assignment of SwAV and DINOv2. It cannot overflow, and it has no gradient.

    Args:
        logits: (B, K), each sample's scores for the prototypes.
        temperature: SwAV's epsilon: a positive number, or a tensor of one element.
        iterations: at least 1.
        group: ranks whose samples are balanced together. Their batches may differ in size.

    Returns:
        (B, K) in float32 (float64 for float64 inputs). Each row sums to 1, and each column to nearly B / K.
    """
    temperature, backend = _checked("sinkhorn", logits, temperature, iterations)
    if backend == "reference":
        return reference.sinkhorn(logits, temperature=temperature, iterations=iterations, group=group)
    logits = logits.detach()
    return _assign(logits, _offsets(logits, temperature, iterations, group, backend), temperature, backend)


def sinkhorn_center(
    logits: Tensor,
    *,
    temperature: float | Tensor = 0.05,
    iterations: int = 3,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """The centre (K,) with which `((logits - center) / temperature).softmax(-1)` is `sinkhorn(logits)`.

    As the `center` of `dino_loss` or `ibot_loss`, it gives DINOv2's Sinkhorn-Knopp teacher with no
    assignment stored. The arguments are those of `sinkhorn`.
    """
    temperature, backend = _checked("sinkhorn_center", logits, temperature, iterations)
    if backend == "reference":
        return reference.sinkhorn_center(logits, temperature=temperature, iterations=iterations, group=group)
    return _offsets(logits.detach(), temperature, iterations, group, backend).sum(0) * temperature


def _checked(op: str, logits: Tensor, temperature: float | Tensor, iterations: int) -> tuple[Tensor, str]:
    checks.Arguments().floats("logits", logits, "B", "K")
    checks.whole_number("iterations", iterations, least=1)
    return checks.temperature(temperature, logits).detach(), backends.choose(op, logits)


def _offsets(
    logits: Tensor,
    temperature: Tensor,
    iterations: int,
    group: "torch.distributed.ProcessGroup | None",
    backend: str,
) -> Tensor:
    """(2, K): what the first round takes off each column, and what the others do.

    The first is as large as the logits, and would round the rest away if they were added.
    """
    first = log_total(_column_logs(logits, None, temperature, backend), group)
    rest = torch.zeros_like(first)
    for _ in range(iterations - 1):
        rest = rest + log_total(_column_logs(logits, torch.stack([first, rest]), temperature, backend), group)
    return torch.stack([first, rest])


# The logarithms (K,) of the column sums: of exp(logits / temperature) if there are no offsets yet, else of
# softmax(logits / temperature - offsets[0] - offsets[1]).
_column_logs = Kernel(
    "sinkhorn_columns(Tensor logits, Tensor? offsets, Tensor temperature, str backend) -> Tensor",
    "sinkhorn.column_logs",
    lambda logits, offsets, temperature, backend: temperature.new_empty(logits.shape[1]),
)
# That softmax.
_assign = Kernel(
    "sinkhorn_assign(Tensor logits, Tensor offsets, Tensor temperature, str backend) -> Tensor",
    "sinkhorn.assign",
    lambda logits, offsets, temperature, backend: temperature.new_empty(logits.shape),
)
