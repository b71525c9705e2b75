"""The rule by which results are judged.

A result is accurate if its greatest error against the reference in float64 is at most twice that of the
reference in the same dtype, plus ULPS units in the last place of its greatest element.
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
from tilefuse.check.call import Call

ULPS = 4
# The error of a lone number, such as a loss, is one draw of its roundings and may be 0 by luck. So the
# reference's error is the worst that it makes on the inputs and on this many that differ in their last bits.
NEIGHBOURS = 24


@dataclass(frozen=True)
class Error:
    """How far one output or gradient is from the float64 result."""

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
    """The error of each of `call.results(function, wrt)`. A wrong shape or dtype raises.

    Where a result is what is left when terms of size `cancelling` cancel, the last place is the terms'.
    """
    actual = call.results(function, wrt)
    plain, exact = _references(call, wrt)
    for name, expected in plain.items():
        got, wanted = ((x.dtype, tuple(x.shape), x.device) for x in (actual[name], expected))
        if got != wanted:
            raise TypeError(f"{name} is {got}, but the reference's is {wanted}")
    actual, plain, exact = (_scored(call, results) for results in (actual, plain, exact))
    if call.op == "knn":
        cancelling = max(cancelling, _greatest(exact["output 0"]))
    sizes = {name: _distance(actual[name], exact[name], plain[name]) for name in exact}
    slack = {name: ULPS * _last_place(exact[name], plain[name].dtype, cancelling) for name in exact}

    own_errors = dict.fromkeys(exact, 0.0)
    generator = torch.Generator().manual_seed(0)
    for neighbour in range(NEIGHBOURS + 1):
        if neighbour:
            nudged = call.map(lambda _, x: _nudged(x, generator))
            plain, exact = (_scored(nudged, results) for results in _references(nudged, wrt))
        for name, expected in plain.items():
            own_errors[name] = max(own_errors[name], _greatest(expected - exact[name]))
        errors = [Error(name, sizes[name], 2 * own_errors[name] + slack[name]) for name in exact]
        if all(error.passed for error in errors):
            break  # more neighbours could only allow more
    return errors


def _references(call: Call, wrt: Collection[str] | None) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The reference's results in the call's own dtypes, and in float64."""
    plain = call.map(lambda _, x: x.contiguous())
    exact = plain.map(lambda _, x: x.double() if x.is_floating_point() else x)
    with backends.backend("reference"):  # through the op, which casts its operands under autocast
        return plain.results(wrt=wrt), exact.results(getattr(tilefuse.reference, call.op), wrt)


def _scored(call: Call, results: dict[str, Tensor]) -> dict[str, Tensor]:
    """The results with each of knn's indices replaced by how far its cosine is from that row's true one.

    Rounding may swap rows that nearly tie, so the indices themselves need not be the reference's. An index
    that repeats, or that lies outside the bank, is infinitely far.
    """
    if call.op != "knn":
        return results
    cosines, indices = results["output 0"], results["output 1"]
    queries, bank = (F.normalize(call.arguments[name].detach().double()) for name in ("queries", "bank"))
    inside = indices.clamp(0, len(bank) - 1)
    repeated = (indices.sort().values.diff() == 0).any(1, keepdim=True)
    gaps = (cosines - (queries @ bank.T).gather(1, inside)).to(cosines.dtype)
    return results | {"output 1": gaps.masked_fill(repeated | (inside != indices), math.inf)}


def _nudged(x: Tensor, generator: torch.Generator) -> Tensor:
    if not x.is_floating_point():
        return x
    autocast = x.ndim and torch.is_autocast_enabled(x.device.type)
    eps = torch.finfo(torch.get_autocast_dtype(x.device.type) if autocast else x.dtype).eps
    steps = 4 * torch.rand(x.shape, generator=generator, dtype=torch.float64) - 2
    return (x * (1 + eps * steps.to(x.device))).to(x.dtype)


def _greatest(x: Tensor) -> float:
    """The greatest finite magnitude."""
    return x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def _distance(actual: Tensor, exact: Tensor, plain: Tensor) -> float:
    """Infinite if `actual` hides a NaN or an infinity, or has one where the same-dtype reference has none."""
    wrong = torch.where(actual.isfinite(), ~exact.isfinite(), plain.isfinite())
    return math.inf if wrong.any() else _greatest(actual - exact)


def _last_place(exact: Tensor, dtype: torch.dtype, least: float) -> float:
    limits = torch.finfo(dtype)
    greatest = max(_greatest(exact.to(dtype)), least, limits.tiny)
    return limits.eps * 2.0 ** math.floor(math.log2(greatest))
