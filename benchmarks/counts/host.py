"""The host's time in a small GPU call, with no GPU: python -m benchmarks.counts.host

The tensors are on the CPU and no kernel runs. What is timed is our Python, autograd and the allocations, then
Triton's binding of each launch's arguments. The driver's few microseconds per launch are not included.
"""

import timeit
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

import tilefuse
from benchmarks.tables import table
from tilefuse import backends
from tilefuse.kernels.launch import recording


def microseconds(work) -> float:
    return min(timeit.repeat(work, number=20, repeat=500)) / 20 * 1e6


def times(loss, *leaves) -> list[str]:
    grad, backend = torch.ones(()), make_backend(GPUTarget("cuda", 90, 32))

    def step():
        launches.clear()
        torch.autograd.grad(loss(*leaves), leaves, grad)

    def bind():
        for binder, launch in zip(binders, launches, strict=True):
            binder(*launch.arguments, **launch.keywords)

    cpu_as_gpu = mock.patch.object(backends, "_TRITON_DEVICES", ("cpu",))
    with cpu_as_gpu, backends.backend("triton"), recording("sm_90") as launches:
        ours = microseconds(step)
    binders = [create_function_from_signature(x.kernel.signature, x.kernel.params, backend) for x in launches]
    return [f"{ours:.0f}", f"{microseconds(bind):.0f}"]


if __name__ == "__main__":
    narrow, wide = (
        [torch.randn(256, width, dtype=torch.bfloat16, requires_grad=True) for _ in range(2)]
        for width in (128, 512)
    )
    rows = [
        ["nt_xent B=256 D=128", *times(tilefuse.nt_xent, *narrow)],
        [
            "ClipLoss B=256 D=512",
            *times(tilefuse.nn.ClipLoss(), *wide, torch.tensor(14.0, requires_grad=True)),
        ],
    ]
    print(table(["call", "Python and autograd, µs", "Triton's binding, µs"], rows))
