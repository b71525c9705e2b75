"""An op with its arguments, which can be cast, modified, and run with any function in the op's place."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilefuse
from tilefuse.opinfo.core.registry import info_of


class Call:
    """An op's name and its keyword arguments. A tensor inside a list is named like "weights[0]".

    Args:
        op: the name of a function in `tilefuse`.
        **arguments: its keyword arguments.

    Example:
        >>> import torch
        >>> from tilefuse.check import Call
        >>> call = Call("poly", z=torch.randn(8, 3), coefficients=torch.randn(3, 4))
        >>> list(call.results())
        ['output 0', 'gradient of z', 'gradient of coefficients']
    """

    def __init__(self, op: str, **arguments: Any) -> None:
        self.op, self.arguments = op, arguments

    def __call__(self, function: Callable[..., Any] | None = None) -> tuple[Tensor, ...]:
        """The outputs of the op, or of `function` in its place.

        For an in-place op, returns copies of the modified tensors and restores the originals.
        """
        info = info_of(self.op)
        in_place = info.in_place if info else None
        written = [x for name, x in self.tensors().items() if name.partition("[")[0] == in_place]
        before = [x.detach().clone() for x in written]
        outputs = (function or getattr(tilefuse, self.op))(**self.arguments)
        if outputs is None:
            outputs = tuple(x.detach().clone() for x in written)
            for x, old in zip(written, before, strict=True):
                x.detach().copy_(old)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def replace(self, **arguments: Any) -> "Call":
        """A copy of the call with these arguments changed or added."""
        return Call(self.op, **self.arguments | arguments)

    def map(self, change: Callable[[str, Tensor], Any]) -> "Call":
        """A copy of the call with each tensor replaced by `change(name, tensor)`."""

        def visit(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [visit(f"{name}[{index}]", item) for index, item in enumerate(value)]
            return change(name, value) if isinstance(value, Tensor) else value

        return Call(self.op, **{name: visit(name, value) for name, value in self.arguments.items()})

    def tensors(self) -> dict[str, Tensor]:
        """The tensor arguments by name."""
        found: dict[str, Tensor] = {}
        self.map(found.setdefault)
        return found

    def floats(self) -> dict[str, Tensor]:
        """The floating-point tensor arguments by name."""
        return {name: x for name, x in self.tensors().items() if x.is_floating_point()}

    def differentiable(self) -> dict[str, Tensor]:
        """The tensors that get a gradient."""
        floats, info = self.floats(), info_of(self.op)
        if info is None or info.differentiable is None:
            return floats
        return {name: floats[name] for name in info.differentiable}

    def to(self, device: str, dtype: torch.dtype = torch.float32) -> "Call":
        """Moves the tensors to `device` and casts them. Indices, masks and scalars keep their dtype."""
        return self.map(lambda _, x: x.to(device, dtype if x.is_floating_point() and x.ndim else None))

    def tracked(self, wrt: Collection[str] | None = None) -> "Call":
        """A copy with detached tensors. Those in `wrt` (default: all differentiable ones) require grad."""
        names = self.differentiable() if wrt is None else wrt
        return self.map(lambda name, x: x.detach().requires_grad_(name in names))

    def results(
        self, function: Callable[..., Any] | None = None, wrt: Collection[str] | None = None
    ) -> dict[str, Tensor]:
        """The outputs, and the gradients of `wrt` for random `grad_outputs` that depend only on shapes."""
        call = self.tracked(wrt)
        outputs = call(function)
        results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
        if leaves := {name: x for name, x in call.floats().items() if x.requires_grad}:
            generator = torch.Generator().manual_seed(0)
            # Drawn in bfloat16, so that every dtype gets the same numbers.
            draw = partial(torch.randn, generator=generator, dtype=torch.bfloat16)
            with_grad = [output for output in outputs if output.requires_grad]
            grad_outputs = [draw(output.shape).to(output) for output in with_grad]
            grads = torch.autograd.grad(with_grad, list(leaves.values()), grad_outputs)
            results |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
        return results
