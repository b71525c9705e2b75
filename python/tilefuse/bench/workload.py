"""A case's inputs, and each contender's step on them."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilefuse.opinfo.core import Case, RandomInputs
from tilefuse.opinfo.core.peers import Function, Peer

Step = Callable[[], tuple[Any, Sequence[Tensor]]]  # -> the outputs and the gradients

# Relative to a tensor's norm. Loose: they only catch a peer that computes a different function.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
_TF32_TOLERANCE = 1e-2  # it has three bits more than bfloat16


class DisagreementError(Exception):
    """A peer's outputs or gradients differ from ours."""


class Workload:
    """Generates the inputs and runs our step once. The peers' steps are checked against that run.

    A step of a case that works in place changes the inputs, so make all the steps before running any.
    Make and run them inside `case.precision()`.
    """

    def __init__(self, case: Case, device: torch.device) -> None:
        self._inputs = RandomInputs(device, case.dtype)
        self._tolerance = _TF32_TOLERANCE if case.tf32 else _TOLERANCES[self._inputs.dtype]
        self._has_compiled = False
        self._in_place = case.in_place
        self._arguments = case.arguments(self._inputs)
        self._leaves = [x for x in tensors_in(self._arguments) if x.requires_grad]
        self._shapes: list[tuple[int, ...]] = []  # of our outputs
        self._grad_outputs: list[Tensor] = []
        self.ours, self._expected = self._prepare(case.ours)
        self.output_bytes = 0 if case.in_place else sum(x.nbytes for x in self._expected.values())

    def peer_step(self, peer: Peer) -> Step:
        if peer.compiles and not self._has_compiled:
            # Earlier cases' graphs would count toward the recompile limit, and add guards to each call.
            torch.compiler.reset()
            self._has_compiled = True
        step, results = self._prepare(peer.build(*self._arguments))
        for name, expected in self._expected.items():
            difference = _relative_difference(results[name], expected)
            if not difference <= self._tolerance:  # also if it is NaN
                raise DisagreementError(f"{name} differs from ours by {difference:.2g} of its norm")
        return step

    def _prepare(self, function: Function) -> tuple[Step, dict[str, Tensor]]:
        """The step of `function`, and what its first run returned."""
        arguments, leaves, grad = self._arguments, self._leaves, torch.autograd.grad
        outputs = self._changes(function) if self._in_place else tensors_in(function(*arguments))
        shapes = [tuple(x.shape) for x in outputs]
        self._shapes = self._shapes or shapes
        if shapes != self._shapes:
            raise DisagreementError(f"its outputs have shapes {shapes}, not {self._shapes}")
        results = {f"output {i}": x.detach() for i, x in enumerate(outputs)}
        if not leaves:
            return lambda: (function(*arguments), ()), results

        with_grad = _requiring_grad(outputs)
        self._grad_outputs = self._grad_outputs or [self._inputs.normal(*x.shape) for x in with_grad]
        grad_outputs = tuple(c.to(x.dtype) for c, x in zip(self._grad_outputs, with_grad, strict=True))
        results |= {f"gradient {i}": x for i, x in enumerate(grad(with_grad, leaves, grad_outputs))}

        def step() -> tuple[Any, Sequence[Tensor]]:
            outputs = function(*arguments)
            return outputs, grad(_requiring_grad(outputs), leaves, grad_outputs)

        return step, results

    def _changes(self, function: Function) -> list[Tensor]:
        """What `function` adds to its first argument's tensors, which are then put back as they were.

        Comparing the new values would be too weak: they are close to the old ones even after a wrong step.
        """
        written = self._arguments[0]
        before = [x.clone() for x in written]
        function(*self._arguments)
        changes = [x - old for x, old in zip(written, before, strict=True)]
        for x, old in zip(written, before, strict=True):
            x.copy_(old)
        return changes


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in nested tuples and lists."""
    if isinstance(value, (tuple, list)):
        return [x for item in value for x in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _requiring_grad(outputs: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (outputs,) if isinstance(outputs, Tensor) else [x for x in outputs if x.requires_grad]


def _relative_difference(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.float(), expected.float()
    return float((actual - expected).norm() / expected.norm().clamp(min=torch.finfo().tiny))


def explain(error: Exception) -> str:
    """Why a contender has no time, in one line."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "can't allocate memory" in str(error):
        return "out of memory"
    first_line = str(error).strip().partition("\n")[0][:200]
    return first_line if isinstance(error, DisagreementError) else f"{type(error).__name__}: {first_line}"
