from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends
from tilefuse import reference as references
from tilefuse.ops import checks
from tilefuse.ops.kept_scores import may_keep, worth_keeping
from tilefuse.ops.library import Kernel, empty_gradients
from tilefuse.utils.dtypes import cast, empty_float32, matmul_operands


def affinity_readout(
    reference: Tensor, target: Tensor, values: Tensor, *, temperature: float | Tensor = 1.0
) -> Tensor:
    """Copies values from reference positions to target positions by attention over their features.

    This is `(target @ reference.mT / temperature).softmax(-1) @ values`, on raw dot products. The three
    tensors share one dtype, and all get gradients.

    Memory grows as R + T, not as R * T. On the CPU the scores are kept for the backward pass, with the same
    results, if D >= 64 and they take at most 4 MiB or number at most a quarter of the features' elements,
    though never under `torch.compile`. From D = 512, that pass holds the scores' gradient for at most D
    targets at a time. On a GPU the scores may be kept while they fit `memory_budget`.

    Paper: Vondrick et al., 2018, "Tracking Emerges by Colorizing Videos".

    Args:
        reference: (B, R, D), the features of the positions to copy from.
        target: (B, T, D), the features of the positions to copy to.
        values: (B, R, C), what is copied, such as colours or labels.
        temperature: a number from 1e-30 to 1e30, or a positive, finite tensor of one element,
            which gets a gradient.

    Returns:
        (B, T, C), in the inputs' dtype.

    Example:
        >>> import torch, tilefuse
        >>> reference, values = torch.eye(3)[None], torch.tensor([[[10.0], [20.0], [30.0]]])
        >>> target = reference[:, [2, 0]]
        >>> tilefuse.affinity_readout(reference, target, values, temperature=0.01).flatten()
        tensor([30., 10.])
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
    readout, _ = (_forward_keeping if keep else _forward)(reference, target, values, temperature, backend)
    return cast(readout, values.dtype)


class _AffinityReadout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        keep: bool,
        reference: Tensor,
        target: Tensor,
        values: Tensor,
        temperature: Tensor,
        backend: str,
    ) -> Any:
        kernel = _forward_keeping if keep else _forward
        readout, statistics = kernel.run(reference, target, values, temperature, backend)
        ctx.save_for_backward(reference, target, values, temperature, readout, statistics)
        ctx.backend = backend
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return readout, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        if grad is None:
            return (None,) * 6
        needs = ctx.needs_input_grad[1:5]  # reference, target, values, temperature
        return None, *_backward(grad, *ctx.saved_tensors, needs, ctx.backend), None


def _fake(keep: bool, reference: Tensor, target: Tensor, values: Tensor, *_: Any) -> Any:
    (batch, rows, channels), targets = values.shape, target.shape[1]
    # Per target: the max score and the sumexp, then with `keep` its R scores.
    statistics = empty_float32(target, 2 + rows if keep else 2, batch, targets)
    # The readout stays float32 because the backward pass subtracts it from numbers close to it.
    return empty_float32(target, batch, targets, channels), statistics


_SIGNATURE = (
    "(Tensor reference, Tensor target, Tensor values, Tensor temperature, str backend) -> (Tensor, Tensor)"
)
_forward = Kernel(
    f"affinity_readout{_SIGNATURE}",
    "affinity_readout.forward",
    partial(_fake, False),
    partial(_AffinityReadout.apply, False),
)
_forward_keeping = Kernel(
    f"affinity_readout_keeping{_SIGNATURE}",
    "affinity_readout.forward_keeping",
    partial(_fake, True),
    partial(_AffinityReadout.apply, True),
)
_backward = Kernel(
    "affinity_readout_backward(Tensor grad, Tensor reference, Tensor target, Tensor values,"
    " Tensor temperature, Tensor readout, Tensor statistics, bool[] needs, str backend)"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    "affinity_readout.backward",
    lambda grad, *arguments: empty_gradients(arguments[:4], needs=arguments[-2]),
)
