"""Compares the back ends on this machine with the references: `tilefuse check`, and the tests' yardstick.

A result is accurate if its greatest error against the reference in float64 is at most twice that of the
reference in the same dtype, plus ULPS units in the last place of its greatest element.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilefuse
from tilefuse import backends

ULPS = 4
# The error of a lone number, such as a loss, is one draw of its roundings and may be 0 by luck. So the
# reference's error is the worst that it makes on the inputs and on this many that differ in their last bits.
NEIGHBOURS = 24


@dataclass(frozen=True)
class Target:
    """A back end on a device. The native one is a target once for each instruction set."""

    backend: str
    device: str
    instruction_set: str | None = None

    def __str__(self) -> str:
        return f"{self.backend}-{self.instruction_set}" if self.instruction_set else self.backend

    def has(self, op: str) -> bool:
        return self.backend != "cuda" or op == "dual_stream"

    @contextlib.contextmanager
    def forced(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(backends.backend(self.backend))
            if self.instruction_set:
                from tilefuse.native import runtime

                stack.enter_context(runtime.use_instruction_set(self.instruction_set))
            yield


def targets() -> list[Target]:
    """Every target on this machine; if a back end is forced, its targets alone, even if they cannot run."""
    gpu, forced = torch.cuda.is_available(), backends.forced()
    if forced not in (None, "native"):
        return [Target(str(forced), "cuda" if gpu else "cpu")]
    try:
        from tilefuse.native import runtime

        found = [Target("native", "cpu", name) for name in runtime.instruction_sets()]
    except ImportError:
        found = [Target("native", "cpu")]  # a broken build must fail its checks, not lose them
    if gpu and forced is None:
        found += [
            Target(name, "cuda") for name in ("triton", "cuda") if not backends.unavailable(name, "cuda")
        ]
    return found


class Call:
    """An op's name and its keyword arguments. A tensor in a list goes by a name such as "weights[0]"."""

    def __init__(self, op: str, **arguments: Any) -> None:
        self.op, self.arguments = op, arguments

    def __call__(self, function: Callable[..., Any] | None = None) -> tuple[Tensor, ...]:
        """The outputs of the op, or of `function` in its place."""
        outputs = (function or getattr(tilefuse, self.op))(**self.arguments)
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

    def to(self, device: str, dtype: torch.dtype = torch.float32) -> "Call":
        """The call on `device` in `dtype`. Indices, masks and scalars, such as a temperature, keep theirs."""
        return self.map(lambda _, x: x.to(device, dtype if x.is_floating_point() and x.ndim else None))

    def tracked(self, wrt: Collection[str] | None = None) -> "Call":
        """The call on new leaves, of which those in `wrt` (by default all floats) need a gradient."""
        names = self.floats() if wrt is None else wrt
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
            cotangents = [draw(output.shape).to(output) for output in outputs]
            grads = torch.autograd.grad(outputs, list(leaves.values()), cotangents)
            results |= {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
        return results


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
    sizes = {name: _distance(actual[name], exact[name], plain[name]) for name in exact}
    slack = {name: ULPS * _last_place(exact[name], plain[name].dtype, cancelling) for name in exact}

    own_errors = dict.fromkeys(exact, 0.0)
    generator = torch.Generator().manual_seed(0)
    for neighbour in range(NEIGHBOURS + 1):
        if neighbour:
            plain, exact = _references(call.map(lambda _, x: _nudged(x, generator)), wrt)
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


# Calls on random float32 CPU tensors. The default sizes are odd, so that they end inside a kernel's tile.


def _keep(batch: int, length: int, kept: int) -> Tensor:
    return torch.rand(batch, length).argsort(1)[:, :kept].contiguous()


def _views(batch: int, width: int) -> tuple[Tensor, Tensor]:
    """Alike enough that partners matter, and not so alike that the loss vanishes."""
    first = torch.randn(batch, width)
    return first, first / math.sqrt(width) + torch.randn(batch, width)


def nt_xent_call(batch: int = 35, width: int = 19, interleaved: bool = False, **options: Any) -> Call:
    a, b = _views(batch, width)
    views = {"a": torch.stack([a, b], dim=1).flatten(0, 1)} if interleaved else {"a": a, "b": b}
    return Call("nt_xent", **views, temperature=torch.tensor(0.2)).replace(**options)


def info_nce_call(batch: int = 35, width: int = 19, queue: int | None = None, **options: Any) -> Call:
    query, key = _views(batch, width)
    negatives = None if queue is None else torch.randn(queue, width)
    temperature = torch.tensor(0.2 if options.get("normalize", True) else math.sqrt(width))
    return Call("info_nce", query=query, key=key, negatives=negatives, temperature=temperature).replace(
        **options
    )


def affinity_readout_call(
    batch: int = 2,
    references: int = 67,
    targets: int = 21,
    width: int = 19,
    channels: int = 3,
    **options: Any,
) -> Call:
    return Call(
        "affinity_readout",
        reference=torch.randn(batch, references, width),
        target=torch.randn(batch, targets, width),
        values=torch.randn(batch, references, channels),
        temperature=torch.tensor(math.sqrt(width) / 2),
    ).replace(**options)


def gather_tokens_call(
    batch: int = 3, length: int = 11, kept: int = 5, width: int = 19, **options: Any
) -> Call:
    tokens, position = torch.randn(batch, length, width), torch.randn(length, width)
    return Call("gather_tokens", tokens=tokens, keep=_keep(batch, length, kept), position=position).replace(
        **options
    )


def scatter_tokens_call(
    batch: int = 3, length: int = 11, kept: int = 5, width: int = 19, **options: Any
) -> Call:
    return Call(
        "scatter_tokens",
        visible=torch.randn(batch, kept, width),
        keep=_keep(batch, length, kept),
        mask_token=torch.randn(width),
        length=length,
        position=torch.randn(length, width),
    ).replace(**options)


def embed_visible_call(
    batch: int = 3,
    channels: int = 3,
    grid: tuple[int, int] = (2, 3),
    patch: int = 3,
    kept: int = 4,
    width: int = 19,
    **options: Any,
) -> Call:
    return Call(
        "embed_visible",
        images=torch.randn(batch, channels, grid[0] * patch, grid[1] * patch),
        weight=torch.randn(width, channels, patch, patch) / patch,
        bias=torch.randn(width),
        keep=_keep(batch, math.prod(grid), kept),
        position=torch.randn(math.prod(grid), width),
    ).replace(**options)


def masked_mse_call(
    batch: int = 3, channels: int = 3, grid: tuple[int, int] = (2, 3), patch: int = 3, **options: Any
) -> Call:
    length = math.prod(grid)
    return Call(
        "masked_mse",
        prediction=torch.randn(batch, length, patch * patch * channels),
        images=torch.rand(batch, channels, grid[0] * patch, grid[1] * patch),
        mask=_keep(batch, length, length) >= length // 4,
        patch_size=patch,
    ).replace(**options)


def poly_call(batch: int = 35, width: int = 19) -> Call:
    return Call("poly", z=torch.randn(batch, width), coefficients=torch.randn(width, 4))


def dual_stream_call(batch: int = 5, widths: Sequence[int] = (7, 19, 11), **options: Any) -> Call:
    """`widths` starts with the input's. The cubics are near the identity, so that float16 holds the norms."""
    layers = list(itertools.pairwise(widths))
    identity, spread = torch.tensor([0.0, 1.0, 0.0, 0.0]), torch.tensor([0.2, 0.2, 0.1, 0.03])
    return Call(
        "dual_stream",
        x=torch.randn(batch, widths[0]),
        weights=[0.7 * torch.randn(width, inputs) / math.sqrt(inputs) for inputs, width in layers],
        biases=[0.2 * torch.randn(width) for _, width in layers],
        coefficients=[identity + spread * torch.randn(width, 4) for _, width in layers],
    ).replace(**options)


# A call for each kernel, named by its op and, after a dash, its form; each takes `batch`. An entry here gets
# checked by `tilefuse check`, and tested for all that every op promises.
SAMPLES: dict[str, Callable[..., Call]] = {
    "nt_xent": nt_xent_call,
    "nt_xent-interleaved": partial(nt_xent_call, interleaved=True, reduction="none"),
    "info_nce": info_nce_call,
    "info_nce-queue": partial(info_nce_call, queue=67, reduction="none"),
    "info_nce-symmetric": partial(info_nce_call, symmetric=True),
    "affinity_readout": affinity_readout_call,
    "gather_tokens": gather_tokens_call,
    "embed_visible": embed_visible_call,
    "scatter_tokens": scatter_tokens_call,
    "masked_mse": partial(masked_mse_call, norm_pix=True),
    "poly": poly_call,
    "dual_stream": dual_stream_call,
    "dual_stream-narrowing": partial(dual_stream_call, widths=(13, 6, 9, 5)),
}


def sample(name: str, **sizes: Any) -> Call:
    """SAMPLES[name] on the same numbers each time. It leaves the global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return SAMPLES[name](**sizes)


@dataclass(frozen=True)
class Check:
    """An op on a target in a dtype. The figures are those of the result that uses most of its allowance."""

    op: str
    backend: str
    instruction_set: str | None
    device: str
    dtype: torch.dtype
    error: float  # NaN if the op raised, as is `allowed`
    allowed: float
    passed: bool
    message: str  # what went wrong, if anything


def run_checks() -> Iterator[Check]:
    """Checks the values and gradients of every op, on every target, in every dtype that has kernels."""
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
    except Exception as exception:  # whatever a kernel raises, the other checks are still of use
        return check(math.nan, math.nan, False, f"{type(exception).__name__}: {exception}")
    worst = max(errors, key=lambda error: error.size / error.allowed)
    return check(worst.size, worst.allowed, worst.passed, "" if worst.passed else str(worst))
