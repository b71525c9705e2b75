"""The description of one op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tilefuse.opinfo.core.case import Case
from tilefuse.opinfo.core.compile_case import CompileCase

if TYPE_CHECKING:
    from tilefuse.opinfo.core.call import Call


@dataclass(frozen=True, kw_only=True)
class OpInfo:
    """Everything that the check, the benchmarks and the shared tests need to know about an op.

    Attributes:
        name: the op's public name.
        samples: builders of small calls, one for each code path, keyed "OP" or "OP-variant". Each takes
            `batch`. `tilefuse check` and tests/ops/promises run all of them.
        differentiable: the arguments that get a gradient. None means all the floating-point ones.
        in_place: the argument, a list of tensors, that the op modifies.
        has_cuda_kernel: whether the CUDA C++ back end implements the op.
        interpreter_sizes: by sample, smaller sizes for Triton's slow interpreter (the default is `batch=3`).
            None skips a sample whose kernels another sample already launches.
        benchmarks: the cases of `tilefuse bench`, at least one in each suite.
        sweep: by row label, the case for a (batch, width) in benchmarks/sweep.py.
        growth: the case at n times the usual size, for benchmarks/growth.py. If the op has a matrix of
            scores, scale both of its sides.
        compile_cases: the launches that tests/kernels/test_compile.py compiles for each GPU.
        kernel_flops: by "module._kernel", the flops of a Triton kernel's `tl.dot` calls, padding included.
            A formula takes `grid` and the kernel's arguments as keywords. Omit kernels with no `tl.dot`.
    """

    name: str
    samples: Mapping[str, Callable[..., "Call"]] = field(default_factory=dict)
    differentiable: tuple[str, ...] | None = None
    in_place: str | None = None
    has_cuda_kernel: bool = False
    interpreter_sizes: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    benchmarks: Sequence[Case]
    sweep: Mapping[str, Callable[[int, int], Case]] = field(default_factory=dict)
    growth: Callable[[int], Case]
    compile_cases: Sequence[CompileCase] = ()
    kernel_flops: Mapping[str, Callable[..., int]] = field(default_factory=dict)
