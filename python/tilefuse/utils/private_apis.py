"""Every use of a private name of torch or Accelerate, each with a fallback for when the name is gone.

Names are looked up once, at import, so a call costs what the private function does. The fallbacks use only
public interfaces. They give the same results, and may be slower.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

FOUND: dict[str, bool] = {}  # each private name of torch, and whether this release has it


def _find(name: str, fallback: Any = None) -> Any:
    """The object with this dotted name, or `fallback` if torch has none."""
    try:
        value = functools.reduce(getattr, name.split(".")[1:], torch)
    except AttributeError:
        FOUND[name] = False
        return fallback
    FOUND[name] = True
    return value


def _assume_true(*_: Any) -> bool:
    """Replaces a query whose answer True only turns a shortcut off."""
    return True


# The dispatcher's state


class _Probe(torch.autograd.Function):
    """Has no `setup_context`, so `apply` raises inside any torch.func transform."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _probe_functorch() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False  # the operator itself then refuses a transform that it does not support
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return False


def _probe_forward_ad() -> bool:
    """Outside a dual level, `unpack_dual` returns the tensor itself and not a view of it."""
    if torch.compiler.is_compiling():
        return False
    x = torch.empty(0, device="cpu")
    return forward_ad.unpack_dual(x).primal is not x


_functorch_active = _find("torch._C._are_functorch_transforms_active", _probe_functorch)
_HAS_DUAL_LEVEL = _find("torch.autograd.forward_ad._current_level") is not None
_dispatch_mode_count = _find("torch._C._len_torch_dispatch_stack", _assume_true)
_profiler_enabled = _find("torch._C._autograd._profiler_enabled", _assume_true)
_is_tracing = _find("torch._C._is_tracing", torch.jit.is_tracing)  # the public one adds two Python calls


def transforms_active() -> bool:
    """Whether a torch.func transform or forward-mode AD is active. Only the references support them."""
    return _functorch_active() or (forward_ad._current_level >= 0 if _HAS_DUAL_LEVEL else _probe_forward_ad())


def can_skip_dispatcher() -> bool:
    """Whether no compiler, tracer, profiler, mode or transform needs to see this thread's operators."""
    return not (
        torch.compiler.is_compiling()
        or _dispatch_mode_count()
        or has_torch_function((None,))  # True for any argument under a TorchFunctionMode
        or _is_tracing()
        or _profiler_enabled()
        or transforms_active()
    )


# Whether autocast is on for any type of device.
autocast_may_be_enabled: Callable[[], bool] = _find("torch._C._is_any_autocast_enabled", _assume_true)

# Truthy inside `torch.autograd.graph.saved_tensors_hooks`. The argument is torch's `ignore_is_tracing`.
saved_tensors_hooks: Callable[[bool], Any] = _find(
    "torch._C._autograd._top_saved_tensors_default_hooks", _assume_true
)

# A context in which operators skip their Autograd kernels. `torch.no_grad` does not skip them, so a caller
# must check the flag, and without it call an operator that has no such kernel.
dispatch_below_autograd: Callable[[], Any] = _find("torch._C._AutoDispatchBelowAutograd", torch.no_grad)
CAN_DISPATCH_BELOW_AUTOGRAD = dispatch_below_autograd is not torch.no_grad


# Assertions


def _assert_on_host(condition: Tensor, message: str) -> None:
    """Waits for the device. Checks nothing while tracing, when the condition has no value."""
    if torch.compiler.is_compiling() or condition.is_meta or type(condition) is not Tensor:
        return
    if not condition:
        raise RuntimeError(message)


# Asserts a tensor of one element on its device, with no synchronisation, also in a compiled graph.
assert_async: Callable[[Tensor, str], None] = _find("torch._assert_async", _assert_on_host)

# Asserts a condition on symbolic sizes in a compiled graph, and lets the compiler rely on it.
assert_symbolic: Callable[[bool], None] = _find("torch._check", lambda condition: None)


# Nested containers. torch's functions also know registered types, such as transformers' ModelOutput.


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, (tuple, list)):
        return [leaf for child in tree for leaf in _leaves(child)]
    return [tree]


def _map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if isinstance(tree, dict):
        return type(tree)({key: _map(function, tree[key], *(x[key] for x in others)) for key in tree})
    if isinstance(tree, (tuple, list)):
        children = [_map(function, *each) for each in zip(tree, *others, strict=True)]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return function(tree, *others)


tree_leaves: Callable[[Any], list[Any]] = _find("torch.utils._pytree.tree_leaves", _leaves)
tree_map: Callable[..., Any] = _find("torch.utils._pytree.tree_map", _map)


# Lists of tensors


def _lerp_each(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, weight)


foreach_lerp_: Callable[..., Any] = _find("torch._foreach_lerp_", _lerp_each)


def _add_each(tensors: Sequence[Tensor], others: Sequence[Tensor], alpha: float = 1) -> None:
    for tensor, other in zip(tensors, others, strict=True):
        tensor.add_(other, alpha=alpha)


def _addcmul_each(tensors: Sequence[Tensor], *factors: Sequence[Tensor]) -> None:
    for tensor, first, second in zip(tensors, *factors, strict=True):
        tensor.addcmul_(first, second)


foreach_add_: Callable[..., Any] = _find("torch._foreach_add_", _add_each)
foreach_addcmul_: Callable[..., Any] = _find("torch._foreach_addcmul_", _addcmul_each)
foreach_mul_: Callable[..., Any] = _find(
    "torch._foreach_mul_", lambda xs, factor: [x.mul_(factor) for x in xs]
)
foreach_norm: Callable[..., Any] = _find("torch._foreach_norm", lambda xs: [x.norm() for x in xs])


# Devices and the installation

# The current CUDA stream of a device index, as an address. The public way builds a Stream on each launch.
current_raw_stream: Callable[[int], int] = _find(
    "torch._C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
_has_avx512_bf16 = _find("torch.cpu._is_avx512_bf16_supported", lambda: False)
_EXTENSION_PATH = _find("torch._C.__file__")


def cpu_has_avx512_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):  # older releases lack it
        return torch.cpu.get_capabilities().get("avx512_bf16", False)
    return _has_avx512_bf16()


def torch_library_path() -> str:
    """A shared library through which ctypes finds the functions of torch's stable C interface."""
    return _EXTENSION_PATH or str(next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*")))


# Modules

# For `isinstance`: the base class of all batch norms, those of other libraries included.
BATCH_NORM: Any = _find(
    "torch.nn.modules.batchnorm._BatchNorm",
    (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
)


def reset_parameters(layer: nn.Module) -> None:
    """Initialises the layer's own parameters again, if it can. MultiheadAttention's method is private."""
    if reset := getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None)):
        reset()


@contextlib.contextmanager
def fresh_accelerate_state() -> Iterator[None]:
    """Sets aside Accelerate's process-wide state, so that a run may choose its own device and precision.

    Without `_shared_state`, runs share the state, and Accelerate itself refuses a change of precision.
    """
    from accelerate.state import AcceleratorState, GradientState, PartialState

    states = [getattr(kind, "_shared_state", {}) for kind in (PartialState, AcceleratorState, GradientState)]
    before = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, old in zip(states, before, strict=True):
            state.clear()
            state.update(old)


def unwrapped(model: nn.Module) -> Any:
    """The model without torch.compile's and DDP's wrappers. It is copied if a part of it has one."""

    def inside(module: nn.Module) -> Any:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            return module.module
        return dict(module.named_children()).get("_orig_mod")

    if (inner := inside(model)) is not None:
        return unwrapped(inner)
    if any(inside(x) is not None for x in model.modules()):
        model = copy.deepcopy(model)
        for name, child in model.named_children():
            setattr(model, name, unwrapped(child))
    return model
