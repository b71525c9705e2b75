"""Registers kernels as `torch.ops.tilefuse` operators.

An op's file holds, in this order:

1. The public function: it checks the arguments, chooses a back end and calls the forward `Kernel`.
2. A plain `torch.autograd.Function`. `forward` calls the forward kernel's `run` and saves what it needs, and
   `backward` calls the backward kernel. Outputs that only the backward pass uses are marked
   non-differentiable, and `set_materialize_grads(False)` stops autograd from making zeros for them.
3. The fake implementations, which give the outputs' shapes to `torch.compile`.
4. The `Kernel`s.

An operator's last argument names its back end. The others go to that back end's launcher. Launchers get
checked, non-empty tensors of any strides, with autocast off, and return new contiguous tensors. A backward
launcher takes `needs`, a flag for each gradient, and returns None where the flag is False.

The dispatcher costs more than a small CPU kernel, and as much as a GPU launch. So launchers are called
directly when the tensors are no subclasses and no mode, tracer or profiler is active.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends
from tilefuse.utils import private_apis

_library = torch.library.Library("tilefuse", "FRAGMENT")
_SCALAR_NAMES = ("temperature", "logit_scale", "logit_bias")


@functools.cache
def _all_plain() -> Callable[[Sequence[Any], bool], bool]:
    """The C++ test of whether a kernel may read these tensors directly: see csrc/plain_tensors.h.

    It is imported on first use. If it is not built, every call goes through the dispatcher.
    """
    if backends.unavailable("native", "cpu"):
        return lambda arguments, no_grad: False
    return backends.launchers("native", "runtime").all_plain


class Kernel:
    """A `torch.library` operator that runs on the back end that its last argument names.

    Args:
        schema: the operator's name and signature.
        launcher: "module.function", looked up in the back end's package.
        fake: takes the operator's arguments and returns empty outputs.
        autograd: takes the operator's arguments and applies its `torch.autograd.Function`. Without it,
            differentiating the outputs raises.
    """

    def __init__(
        self, schema: str, launcher: str, fake: Callable[..., Any], autograd: Callable[..., Any] | None = None
    ) -> None:
        self.name, signature = schema.split("(", 1)
        self._module, self._function = launcher.split(".")
        self._autograd = autograd or self._without_derivative
        parameters = signature.partition(") -> ")[0].split(", ")
        self._scalars = [index for index, x in enumerate(parameters) if x.endswith(_SCALAR_NAMES)]
        self.operator = self._below_autograd = self._define(schema, fake, self._autograd)
        if not private_apis.CAN_DISPATCH_BELOW_AUTOGRAD:
            # `run` must not re-enter `autograd`, so it calls a second operator that autograd passes over.
            twin = f"{self.name}_no_autograd({signature}"
            self._below_autograd = self._define(twin, fake, torch.library.fallthrough_kernel)

    def _define(self, schema: str, fake: Callable[..., Any], autograd: Callable[..., Any]) -> Any:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        for key in ("CPU", "CUDA"):
            _library.impl(name, self._launch, key)
        # Not register_autograd: its wrappers cost more than a small dual stream's kernels.
        _library.impl(name, autograd, "Autograd")
        torch.library.register_fake(f"tilefuse::{name}", fake, lib=_library)
        return getattr(torch.ops.tilefuse, name).default

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.operator(*arguments)
        if _all_plain()(arguments, torch.is_grad_enabled()) and backends.can_skip_dispatcher():
            return self._launch(*arguments)
        return self._autograd(*arguments)  # the dispatcher would call this first too

    def run(self, *arguments: Any) -> Any:
        """Calls the operator below autograd, as a Function's `forward` must."""
        if not torch.is_grad_enabled() and backends.can_skip_dispatcher() and _all_plain()(arguments, False):
            return self._launch(*arguments)
        with private_apis.dispatch_below_autograd():
            return self._below_autograd(*arguments)

    def _launch(self, *arguments: Any) -> Any:
        *operands, backend = arguments
        launcher = getattr(backends.launchers(backend, self._module), self._function)
        if backend == "native":  # autocast affects nothing that it calls
            return launcher(*operands)
        for index in self._scalars:
            # A scalar given as a number is a CPU tensor. GPU kernels take it by value.
            if operands[index].is_cpu and not operands[index].requires_grad:
                operands[index] = operands[index].item()
        if not private_apis.autocast_may_be_enabled():
            return launcher(*operands)
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return launcher(*operands)

    def _without_derivative(self, *arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.run(*arguments)
        tensors = [x for x in private_apis.tree_leaves(arguments) if isinstance(x, Tensor)]
        if not any(x.requires_grad for x in tensors):
            return self.run(*arguments)
        outputs = self.run(*arguments)
        if isinstance(outputs, (tuple, list)):
            return type(outputs)(_RefuseDerivative.apply(self.name, list(outputs), *tensors))
        return _RefuseDerivative.apply(self.name, [outputs], *tensors)[0]


class _RefuseDerivative(torch.autograd.Function):
    """Connects `outputs` to their `sources` in the graph, so that a second derivative raises and is not 0."""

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


def detached(x: Tensor) -> Tensor:
    """`x.detach()`, skipped where it would change nothing, as it takes a microsecond."""
    return x.detach() if x.requires_grad or backends.transforms_active() else x


def empty_gradients(tensors: Sequence[Tensor | None], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """The fake outputs of a backward operator: an empty gradient for each tensor that needs one."""
    pairs = zip(tensors, needs, strict=True)
    return tuple(x.new_empty(x.shape) if x is not None and needed else None for x, needed in pairs)
