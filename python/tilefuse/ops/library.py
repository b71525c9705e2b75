"""Registers kernels as `torch.ops.tilefuse` operators.

An operator's last argument names its back end, and the others go to the function of that back end's module
that launches the kernel. Launchers get checked, non-empty tensors of any strides, with autocast off, and
return new contiguous tensors. A backward launcher takes `needs`, a flag for each gradient, and returns None
where the flag is off.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends

_library = torch.library.Library("tilefuse", "FRAGMENT")


class Kernel:
    """The operator that `schema` declares, run by `launcher` ("module.function") of the chosen back end.

    `fake` takes the operator's arguments and returns empty outputs. `autograd` takes them too, and applies a
    torch.autograd.Function whose forward calls `run`. Without it the outputs cannot be differentiated.
    """

    def __init__(
        self, schema: str, launcher: str, fake: Callable[..., Any], autograd: Callable[..., Any] | None = None
    ) -> None:
        self.name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.operator = getattr(torch.ops.tilefuse, self.name).default
        self._module, self._function = launcher.split(".")
        self._autograd = autograd or self._without_derivative
        for device_type in ("cpu", "cuda"):
            _library.impl(self.name, self._launcher_on(device_type), device_type.upper())
        # Not register_autograd: its wrappers cost more than a small dual stream's kernels.
        _library.impl(self.name, self._autograd, "Autograd")
        _library._register_fake(self.name, fake)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.operator(*arguments)
        return self._autograd(*arguments)  # where the dispatcher would arrive, one round trip sooner

    def run(self, *arguments: Any) -> Any:
        """Calls the operator with no regard to gradients."""
        with torch._C._AutoDispatchBelowAutograd():
            return self.operator(*arguments)

    def _launcher_on(self, device_type: str) -> Callable[..., Any]:
        def launch(*arguments: Any) -> Any:
            launcher = getattr(backends.launchers(arguments[-1], self._module), self._function)
            if not torch.is_autocast_enabled(device_type):
                return launcher(*arguments[:-1])
            with torch.autocast(device_type, enabled=False):
                return launcher(*arguments[:-1])

        return launch

    def _without_derivative(self, *arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.run(*arguments)
        tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if isinstance(x, Tensor)]
        if not any(x.requires_grad for x in tensors):
            return self.run(*arguments)
        outputs, structure = torch.utils._pytree.tree_flatten(self.run(*arguments))
        return structure.unflatten(_RefuseDerivative.apply(self.name, outputs, *tensors))


class _RefuseDerivative(torch.autograd.Function):
    """Ties `outputs` to the tensors that they came from, so that a second derivative raises and is not 0."""

    @staticmethod
    def forward(ctx: Any, name: str, outputs: list[Tensor | None], *sources: Tensor) -> tuple[Any, ...]:
        ctx.operator_name = name
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(
            f"tilefuse::{ctx.operator_name} has no derivative. For a second derivative, make the forward "
            'call inside `with tilefuse.backend("reference"):`'
        )


def empty_gradients(tensors: Sequence[Tensor | None], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """What a backward operator's fake returns."""
    pairs = zip(tensors, needs, strict=True)
    return tuple(x.new_empty(x.shape) if x is not None and needed else None for x, needed in pairs)
