"""Compiles a recorded launch with no GPU, and reads the binary's resource usage."""

import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

_CONTEXT = ir.context()  # it caches layouts, so sharing it saves a quarter of the time


class Binary(NamedTuple):
    shared_bytes: int
    registers: int
    spilled_bytes: int
    multiplies_matrices: bool  # excluding IEEE float32, for which there are no tensor cores
    uses_tensor_cores: bool
    asserts: bool


def _specialise(launch, architecture):
    """The steps of `JITFunction.run`, so that constants and alignments are those of a real launch."""
    kernel = launch.kernel
    target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    backend = make_backend(target)
    keywords = {"debug": bool(kernel.debug)} | launch.keywords
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialisation = kernel._pack_args(backend, keywords, *bind(*launch.arguments, **keywords))
    return ASTSource(kernel, *specialisation), backend, options


def compile_launch(launch, architecture):
    source, backend, options = _specialise(launch, architecture)
    with mock.patch.object(ir, "context", return_value=_CONTEXT), triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True
        return triton.compile(source, target=backend.target, options=vars(options))


def translate_launch(launch, architecture):
    """The first stage alone, from Python to Triton's IR."""
    source, backend, options = _specialise(launch, architecture)
    ir.load_dialects(_CONTEXT)
    backend.load_dialects(_CONTEXT)
    generators = backend.get_codegen_implementation(options)
    return source.make_ir(backend.target, options, generators, backend.get_module_map(), _CONTEXT)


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
        asserts="__assertfail" in compiled.asm["ptx"],
    )
