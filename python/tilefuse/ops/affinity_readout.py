from functools import partial
from typing import Any

from torch import Tensor

from tilefuse import backends
from tilefuse import reference as references
from tilefuse.ops import checks
from tilefuse.ops.kept_scores import may_keep, worth_keeping
from tilefuse.ops.library import Kernel, empty_gradients, with_backward
from tilefuse.utils.dtypes import cast, empty_float32, matmul_operands


def affinity_readout(
    reference: Tensor, target: Tensor, values: Tensor, *, temperature: float | Tensor = 1.0
) -> Tensor:
    """`(target @ reference.mT / temperature).softmax(-1) @ values`, with no large T×R matrix.

    Args:
        reference: (B, R, D), the features of the positions to copy from.
        target: (B, T, D), the features of the positions to copy to. Nothing is normalised.
        values: (B, R, C), what is copied: colours or labels.
        temperature: a positive number, or a tensor of one element, which gets a gradient.

    Returns:
        (B, T, C), in the inputs' dtype.
    """
    arguments = checks.Arguments()
    arguments.floats("reference", reference, "B", "R", "D")
    arguments.floats("target", target, "B", "T", "D")
    arguments.floats("values", values, "B", "R", "C")
    temperature = checks.temperature(temperature, reference)
    reference, target, values = matmul_operands(reference=reference, target=target, values=values)

    backend = backends.choose("affinity_readout", reference, target, values)
    if backend == "reference":
        return references.affinity_readout(reference, target, values, temperature=temperature)
    batch, rows, _ = reference.shape
    if backend == "triton" and may_keep(reference, target):
        keep = backends.launchers(backend, "affinity_readout").keeps_scores(reference, target)
    else:
        keep = worth_keeping(batch * rows * target.shape[1], backend, reference, target)
    readout, _ = (_keeping if keep else _forward)(reference, target, values, temperature, backend)
    return cast(readout, values.dtype)


def _fake(
    reference: Tensor,
    target: Tensor,
    values: Tensor,
    temperature: Tensor,
    backend: str,
    *,
    keep: bool = False,
) -> Any:
    (batch, rows, channels), targets = values.shape, target.shape[1]
    # The readout stays float32 because the backward pass subtracts it from numbers close to it.
    # statistics: each target's greatest score, and its sum of exponentials.
    statistics = empty_float32(target, 2 + rows if keep else 2, batch, targets)
    return empty_float32(target, batch, targets, channels), statistics


_backward = Kernel(
    "affinity_readout_backward(Tensor grad, Tensor reference, Tensor target, Tensor values,"
    " Tensor temperature, Tensor readout, Tensor statistics, bool[] needs, str backend)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    "affinity_readout.backward",
    lambda grad, *arguments: empty_gradients(arguments[:4], needs=arguments[-2]),
)
_forward, _keeping = (
    with_backward(
        f"affinity_readout{suffix}(Tensor reference, Tensor target, Tensor values, Tensor temperature,"
        " str backend) -> (Tensor, Tensor)",
        f"affinity_readout.forward{suffix}",
        partial(_fake, keep=bool(suffix)),
        _backward,
        gradients=4,
        saves=slice(None),
    )
    for suffix in ("", "_keeping")
)
