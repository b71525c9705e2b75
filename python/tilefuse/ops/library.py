"""Registers kernels as `torch.ops.tilefuse` operators.

An operator's last argument names its back end, and the others go to the function of that back end's module
that launches the kernel. Launchers get checked, non-empty tensors of any strides, with autocast off, and
return new contiguous tensors. A backward launcher takes `needs`, a flag for each gradient, and returns None
where the flag is off.

The dispatcher costs more than a small CPU kernel, and as much as a GPU launch. So launchers are called
directly where nothing could tell: on plain tensors, with no mode, tracer or profiler at work.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilefuse import backends

_library = torch.library.Library("tilefuse", "FRAGMENT")


@functools.cache
def _all_plain() -> Callable[[Sequence[Any], bool], bool]:
    """See csrc/plain_tensors.h. It is imported on first use. Without it, every call takes the dispatcher."""
    if backends.unavailable("native", "cpu"):
        return lambda arguments, constant: False
    return backends.launchers("native", "runtime").all_plain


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
        names = [argument.name for argument in self.operator._schema.arguments]
        self._temperatures = [index for index, name in enumerate(names) if name.endswith("temperature")]
        for key in ("CPU", "CUDA"):
            _library.impl(self.name, self._launch, key)
        # Not register_autograd: its wrappers cost more than a small dual stream's kernels.
        _library.impl(self.name, self._autograd, "Autograd")
        _library._register_fake(self.name, fake)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.operator(*arguments)
        if _all_plain()(arguments, torch.is_grad_enabled()) and backends.unobserved():
            return self._launch(*arguments)
        return self._autograd(*arguments)  # where the dispatcher would arrive, one round trip sooner

    def run(self, *arguments: Any) -> Any:
        """Calls the operator with no regard to gradients."""
        if not torch.is_grad_enabled() and backends.unobserved() and _all_plain()(arguments, False):
            return self._launch(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return self.operator(*arguments)

    def _launch(self, *arguments: Any) -> Any:
        *operands, backend = arguments
        launcher = getattr(backends.launchers(backend, self._module), self._function)
        if backend == "native":  # it uses nothing that autocast would change
            return launcher(*operands)
        for index in self._temperatures:
            # One that came as a number is on the CPU. See `Scalar` in tilefuse.kernels.tiles.
            if operands[index].is_cpu and not operands[index].requires_grad:
                operands[index] = operands[index].item()
        if not torch._C._is_any_autocast_enabled():
            return launcher(*operands)
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return launcher(*operands)

    def _without_derivative(self, *arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.run(*arguments)
        tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if isinstance(x, Tensor)]
        if not any(x.requires_grad for x in tensors):
            return self.run(*arguments)
        outputs, structure = torch.utils._pytree.tree_flatten(self.run(*arguments))
        return structure.unflatten(_RefuseDerivative.apply(self.name, outputs, *tensors))


def with_backward(
    schema: str,
    launcher: str,
    fake: Callable[..., Any],
    backward: Kernel,
    gradients: int,
    saves: slice = slice(1, None),
) -> Kernel:
    """A Kernel whose tensors come first, and whose first output is differentiated by the first `gradients`.

    `backward` takes that output's gradient, the tensors, the outputs that `saves` picks, the other arguments
    but the back end, `needs` unless there is one gradient alone, and the back end.
    """

    def forward(ctx: Any, *arguments: Any) -> Any:
        outputs = kernel.run(*arguments)
        ctx.options, ctx.backend = arguments[tensors:-1], arguments[-1]
        ctx.set_materialize_grads(False)  # zeros for the other outputs would be made and never read
        if isinstance(outputs, Tensor):
            ctx.save_for_backward(*arguments[:tensors])
        else:
            ctx.save_for_backward(*arguments[:tensors], *outputs[saves])
            ctx.mark_non_differentiable(*[x for x in outputs[1:] if x is not None])
        return outputs

    def differentiate(ctx: Any, grad: Tensor | None, *_: None) -> Any:
        if grad is None:
            return nothing
        if gradients == 1:
            return backward(grad, *ctx.saved_tensors, *ctx.options, ctx.backend), *nothing[1:]
        needs = ctx.needs_input_grad[:gradients]
        return *backward(grad, *ctx.saved_tensors, *ctx.options, needs, ctx.backend), *nothing[gradients:]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(
        schema.partition("(")[0].title().replace("_", ""), (torch.autograd.Function,), methods
    )
    kernel = Kernel(schema, launcher, fake, function.apply)
    types = [str(argument.type) for argument in kernel.operator._schema.arguments]
    tensors, nothing = sum("Tensor" in name for name in types), (None,) * len(types)
    return kernel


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


def constant(x: Tensor) -> Tensor:
    """`x.detach()`, which takes a microsecond even where it changes nothing."""
    return x.detach() if x.requires_grad or backends.transforms_active() else x


def empty_gradients(tensors: Sequence[Tensor | None], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """What a backward operator's fake returns."""
    pairs = zip(tensors, needs, strict=True)
    return tuple(x.new_empty(x.shape) if x is not None and needed else None for x, needed in pairs)
