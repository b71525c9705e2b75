import torch
from torch import Tensor

from tilefuse import backends, reference
from tilefuse.ops import checks
from tilefuse.ops.library import Kernel, constant
from tilefuse.utils.checks import check_integer
from tilefuse.utils.distributed import log_total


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
    logits = constant(logits)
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
    """The centre (K,) with which `((logits - center) / temperature).softmax(-1)` is `sinkhorn(logits)`.

    As the `center` of `dino_loss` or `ibot_loss`, it gives DINOv2's Sinkhorn-Knopp teacher with no
    assignment stored. The arguments are those of `sinkhorn`.
    """
    temperature, backend = _checked("sinkhorn_center", logits, temperature, iterations)
    if backend == "reference":
        return reference.sinkhorn_center(logits, temperature=temperature, iterations=iterations, group=group)
    if backend == "triton" and group is None:
        return _center(constant(logits), temperature, iterations, backend)
    offsets, common = _offsets(constant(logits), temperature, iterations, group, backend)
    return (offsets.sum(0) + common) * temperature


def _checked(op: str, logits: Tensor, temperature: float | Tensor, iterations: int) -> tuple[Tensor, str]:
    checks.Arguments().floats("logits", logits, "B", "K")
    check_integer("iterations", iterations, least=1)
    return constant(checks.temperature(temperature, logits)), backends.choose(op, logits)


def _offsets(
    logits: Tensor,
    temperature: Tensor,
    iterations: int,
    group: "torch.distributed.ProcessGroup | None",
    backend: str,
) -> tuple[Tensor, Tensor]:
    """What the first round and the others take off each column (2, K), and a part common to all columns.

    The first is as large as the logits, and the common part grows by about log(B / K) a round. Either would
    round the rest away if they were added, and a softmax needs no common part.
    """
    first = log_total(_column_logs(logits, None, temperature, backend), group)
    rest, means = torch.zeros_like(first), [first.new_zeros(())]
    for _ in range(iterations - 1):
        logs = log_total(_column_logs(logits, torch.stack([first, rest]), temperature, backend), group)
        means.append(logs.mean().nan_to_num(0, 0, 0))
        rest = rest + (logs - means[-1])
    return torch.stack([first, rest]), torch.stack(means).sum()


# All iterations in one operator, where no collective comes between them.
_balance = Kernel(
    "sinkhorn(Tensor logits, Tensor temperature, SymInt iterations, str backend) -> Tensor",
    "sinkhorn.balance",
    lambda logits, temperature, iterations, backend: logits.new_empty(logits.shape, dtype=torch.float32),
)
# The same for the centre. Only Triton has it, where each further operator would be a launch.
_center = Kernel(
    "sinkhorn_center(Tensor logits, Tensor temperature, SymInt iterations, str backend) -> Tensor",
    "sinkhorn.center",
    lambda logits, temperature, iterations, backend: logits.new_empty(logits.shape[1], dtype=torch.float32),
)
# The logarithms (K,) of the column sums: of exp(logits / temperature) if there are no offsets yet, else of
# softmax(logits / temperature - offsets[0] - offsets[1]).
_column_logs = Kernel(
    "sinkhorn_columns(Tensor logits, Tensor? offsets, Tensor temperature, str backend) -> Tensor",
    "sinkhorn.column_logs",
    lambda logits, offsets, temperature, backend: logits.new_empty(logits.shape[1], dtype=torch.float32),
)
# That softmax.
_assign = Kernel(
    "sinkhorn_assign(Tensor logits, Tensor offsets, Tensor temperature, str backend) -> Tensor",
    "sinkhorn.assign",
    lambda logits, offsets, temperature, backend: logits.new_empty(logits.shape, dtype=torch.float32),
)
