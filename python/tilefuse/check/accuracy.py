"""The accuracy rule. With `exact` the reference in float64 and `plain` the reference in the op's dtype:

max|actual - exact| <= 2 * max|plain - exact| + ULPS * ulp(max|exact|)
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilefuse
from tilefuse import backends
from tilefuse.opinfo.core import Call

ULPS = 4
# The rounding error of a scalar, such as a loss, can be 0 by luck. So max|plain - exact| is also taken over
# up to this many copies of the inputs, each perturbed in its last bits.
NEIGHBOURS = 24


@dataclass(frozen=True)
class Error:
    """How far one output or gradient is from the float64 reference.

    Attributes:
        result: its name, such as "output 0" or "gradient of z".
        size: its maximum absolute error.
        allowed: the tolerance.

    Example:
        >>> from tilefuse.check import Error
        >>> error = Error("output 0", size=3e-6, allowed=1e-6)
        >>> error.passed, str(error)
        (False, 'output 0 is off by 3e-06, where 1e-06 is allowed')
    """

    result: str
    size: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.size <= self.allowed

    def __str__(self) -> str:
        return f"{self.result} is off by {self.size:.3g}, where {self.allowed:.3g} is allowed"


def measure(
    call: Call,
    function: Callable[..., Any] | None = None,
    wrt: Collection[str] | None = None,
    cancelling: float = 0.0,
) -> list[Error]:
    """Measures each output and gradient of a call against the reference in float64.

    The tolerance is twice the error of the reference in the call's own dtype, plus `ULPS` units in the last
    place of the result's largest element.

    Args:
        call: the op and its arguments.
        function: runs in place of the op, with the same keyword arguments.
        wrt: the arguments whose gradients to measure. The default is all the differentiable ones.
        cancelling: if a result is a small difference of large terms, the size of those terms. The unit in
            the last place is then taken at that size.

    Returns:
        An `Error` for each entry of `call.results(function, wrt)`.

    Raises:
        TypeError: a result's shape, dtype or device differs from the reference's.

    Example:
        >>> from tilefuse.check import measure, sample
        >>> [(error.result, error.passed) for error in measure(sample("poly"), wrt=["z"])]
        [('output 0', True), ('gradient of z', True)]
    """
    actual = call.results(function, wrt)
    plain, exact = _references(call, wrt)
    for name, expected in plain.items():
        got, wanted = ((x.dtype, tuple(x.shape), x.device) for x in (actual[name], expected))
        if got != wanted:
            raise TypeError(f"{name} is {got}, but the reference's is {wanted}")
    actual, plain, exact = (_comparable(call, results) for results in (actual, plain, exact))
    if call.op == "knn":
        cancelling = max(cancelling, _max_abs(exact["output 0"]))
    sizes = {name: _max_error(actual[name], exact[name], plain[name]) for name in exact}
    slack = {name: ULPS * _ulp(exact[name], plain[name].dtype, cancelling) for name in exact}

    reference_errors = dict.fromkeys(exact, 0.0)
    generator = torch.Generator().manual_seed(0)
    for attempt in range(NEIGHBOURS + 1):
        if attempt:
            perturbed = call.map(lambda _, x: _perturbed(x, generator))
            plain, exact = (_comparable(perturbed, results) for results in _references(perturbed, wrt))
        for name, expected in plain.items():
            reference_errors[name] = max(reference_errors[name], _max_abs(expected - exact[name]))
        errors = [Error(name, sizes[name], 2 * reference_errors[name] + slack[name]) for name in exact]
        if all(error.passed for error in errors):
            break  # more perturbations could only raise the tolerance
    return errors


def _references(call: Call, wrt: Collection[str] | None) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The reference's results in the call's own dtypes, and in float64."""
    plain = call.map(lambda _, x: x.contiguous())
    exact = plain.map(lambda _, x: x.double() if x.is_floating_point() else x)
    with backends.backend("reference"):  # through the op, which casts its operands under autocast
        return plain.results(wrt=wrt), exact.results(getattr(tilefuse.reference, call.op), wrt)


def _comparable(call: Call, results: dict[str, Tensor]) -> dict[str, Tensor]:
    """For knn, replaces each index by (returned cosine - true cosine of that bank row).

    Rounding may swap near ties, so the indices need not equal the reference's. A repeated or out-of-range
    index gets an infinite error.
    """
    if call.op != "knn":
        return results
    cosines, indices = results["output 0"], results["output 1"]
    queries, bank = (F.normalize(call.arguments[name].detach().double()) for name in ("queries", "bank"))
    inside = indices.clamp(0, len(bank) - 1)
    repeated = (indices.sort().values.diff() == 0).any(1, keepdim=True)
    gaps = (cosines - (queries @ bank.T).gather(1, inside)).to(cosines.dtype)
    return results | {"output 1": gaps.masked_fill(repeated | (inside != indices), math.inf)}


def _perturbed(x: Tensor, generator: torch.Generator) -> Tensor:
    if not x.is_floating_point():
        return x
    autocast = x.ndim and torch.is_autocast_enabled(x.device.type)
    eps = torch.finfo(torch.get_autocast_dtype(x.device.type) if autocast else x.dtype).eps
    steps = 4 * torch.rand(x.shape, generator=generator, dtype=torch.float64) - 2
    return (x * (1 + eps * steps.to(x.device))).to(x.dtype)


def _max_abs(x: Tensor) -> float:
    """The largest finite magnitude."""
    return x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def _max_error(actual: Tensor, exact: Tensor, plain: Tensor) -> float:
    """Infinite if `actual` hides a NaN or an infinity, or has one where the same-dtype reference has none."""
    wrong = torch.where(actual.isfinite(), ~exact.isfinite(), plain.isfinite())
    return math.inf if wrong.any() else _max_abs(actual - exact)


def _ulp(exact: Tensor, dtype: torch.dtype, min_magnitude: float) -> float:
    limits = torch.finfo(dtype)
    magnitude = max(_max_abs(exact.to(dtype)), min_magnitude, limits.tiny)
    return limits.eps * 2.0 ** math.floor(math.log2(magnitude))
