"""Compiles a recorded launch with no GPU, and reads what the result needs."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature


class Binary(NamedTuple):
    shared_bytes: int
    registers: int
    spilled_bytes: int
    multiplies_matrices: bool  # other than exact float32, for which there are no tensor cores
    uses_tensor_cores: bool


def compile_launch(launch, architecture):
    """The steps of `JITFunction.run`, so that constants and alignments are those of a real launch."""
    kernel = launch.kernel
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    backend = make_backend(target)
    keywords = {"debug": bool(kernel.debug)} | launch.keywords
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialisation = kernel._pack_args(backend, keywords, *bind(*launch.arguments, **keywords))
    return triton.compile(ASTSource(kernel, *specialisation), target=target, options=vars(options))


def inspect(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    dots = re.findall(r"= tt\.dot .*", compiled.asm["ttir"])
    return Binary(
        shared_bytes=compiled.metadata.shared,
        registers=registers,
        spilled_bytes=stack,
        multiplies_matrices=any("tf32" in dot or "f16>" in dot for dot in dots),
        uses_tensor_cores=re.search(r"\b(wgmma\.mma_async|mma\.sync)\b", compiled.asm["ptx"]) is not None,
    )
