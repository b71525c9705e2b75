"""A call of an op as a value, which can be moved, varied, and run with any function in the op's place."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilefuse

# The arguments that get a gradient, where not all the floating-point ones do.
_DIFFERENTIABLE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["dino_loss", "ibot_loss"], ("student",)),
    **dict.fromkeys(["dino_head_loss", "ibot_head_loss"], ("student", "student_weight")),
    **dict.fromkeys(["sinkhorn", "sinkhorn_center", "ema_update_", "knn", "propagate_labels"], ()),
}
# The list that an op changes in place.
_WRITTEN = {"ema_update_": "averages"}


class Call:
    """An op's name and its keyword arguments. A tensor in a list goes by a name such as "weights[0]"."""

    def __init__(self, op: str, **arguments: Any) -> None:
        self.op, self.arguments = op, arguments

    def __call__(self, function: Callable[..., Any] | None = None) -> tuple[Tensor, ...]:
        """The outputs of the op, or of `function` in its place.

        Those of an op that works in place are copies of what it wrote, and its writing is undone.
        """
        written = [x for name, x in self.tensors().items() if name.partition("[")[0] == _WRITTEN.get(self.op)]
        before = [x.detach().clone() for x in written]
        outputs = (function or getattr(tilefuse, self.op))(**self.arguments)
        if outputs is None:
            outputs = tuple(x.detach().clone() for x in written)
            for x, old in zip(written, before, strict=True):
                x.detach().copy_(old)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def replace(self, **arguments: Any) -> "Call":
        return Call(self.op, **self.arguments | arguments)

    def map(self, change: Callable[[str, Tensor], Any]) -> "Call":
        """The call with `change(name, tensor)` for each tensor."""

        def visit(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [visit(f"{name}[{index}]", item) for index, item in enumerate(value)]
            return change(name, value) if isinstance(value, Tensor) else value

        return Call(self.op, **{name: visit(name, value) for name, value in self.arguments.items()})

    def tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        self.map(found.setdefault)
        return found

    def floats(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.tensors().items() if x.is_floating_point()}

    def differentiable(self) -> dict[str, Tensor]:
        """The tensors that get a gradient."""
        floats = self.floats()
        return {name: floats[name] for name in _DIFFERENTIABLE.get(self.op, floats)}

    def to(self, device: str, dtype: torch.dtype = torch.float32) -> "Call":
        """The call on `device` in `dtype`. Indices, masks and scalars, such as a temperature, keep theirs."""
        return self.map(lambda _, x: x.to(device, dtype if x.is_floating_point() and x.ndim else None))

    def tracked(self, wrt: Collection[str] | None = None) -> "Call":
        """The call on new leaves, of which those in `wrt` (by default all that can) need a gradient."""
        names = self.differentiable() if wrt is None else wrt
        return self.map(lambda name, x: x.detach().requires_grad_(name in names))

    def results(
        self, function: Callable[..., Any] | None = None, wrt: Collection[str] | None = None
    ) -> dict[str, Tensor]:
        """The outputs, and the gradients of `wrt` for random cotangents that depend on the shapes alone."""
        call = self.tracked(wrt)
        outputs = call(function)
        results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
        if leaves := {name: x for name, x in call.floats().items() if x.requires_grad}:
            generator = torch.Generator().manual_seed(0)
            # Drawn in bfloat16, so that every dtype gets the same numbers.
            draw = partial(torch.randn, generator=generator, dtype=torch.bfloat16)
            ends = [output for output in outputs if output.requires_grad]
            cotangents = [draw(output.shape).to(output) for output in ends]
            grads = torch.autograd.grad(ends, list(leaves.values()), cotangents)
            results |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
        return results
