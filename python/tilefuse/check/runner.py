"""Runs every sample on every target."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from tilefuse import backends
from tilefuse.check.accuracy import measure
from tilefuse.check.machine import Target, targets
from tilefuse.check.samples import SAMPLES, sample
from tilefuse.opinfo.core import Call


@dataclass(frozen=True)
class Check:
    """The outcome of checking one op on one target in one dtype.

    `error` and `allowed` belong to the output or gradient with the highest error / allowed.

    Example:
        >>> from tilefuse.check import run_checks
        >>> check = next(run_checks())
        >>> check.op, check.error <= check.allowed, check.message
        ('nt_xent', True, '')
    """

    op: str
    backend: str
    instruction_set: str | None
    device: str
    dtype: torch.dtype
    error: float  # NaN if the op raised, and so is `allowed`
    allowed: float
    passed: bool
    message: str  # what went wrong, if anything


def run_checks() -> Iterator[Check]:
    """Checks the values and gradients of every op, on every target, in every dtype that has kernels.

    Yields:
        A `Check` as each finishes. An exception in a kernel becomes a failed check.

    Example:
        >>> from itertools import islice
        >>> from tilefuse.check import run_checks
        >>> [check.passed for check in islice(run_checks(), 3)]
        [True, True, True]
    """
    calls = [sample(name) for name in SAMPLES]
    ops = dict.fromkeys(call.op for call in calls)
    for op, target, dtype in itertools.product(ops, targets(), backends.KERNEL_DTYPES):
        if target.has(op):
            yield _check([call for call in calls if call.op == op], target, dtype)


def _check(calls: list[Call], target: Target, dtype: torch.dtype) -> Check:
    check = partial(Check, calls[0].op, target.backend, target.instruction_set, target.device, dtype)
    try:
        with target.forced(), torch.enable_grad():
            errors = [error for call in calls for error in measure(call.to(target.device, dtype))]
    except Exception as exception:  # report it, and go on with the other checks
        return check(math.nan, math.nan, False, f"{type(exception).__name__}: {exception}")
    worst = max(errors, key=lambda error: error.size / error.allowed)
    return check(worst.size, worst.allowed, worst.passed, "" if worst.passed else str(worst))
