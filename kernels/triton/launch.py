"""The one way in which a kernel is launched.

An op's module declares a `Table` of settings for each kernel (or several, and picks by dtype or width):

    _TILES = Table(default=Settings(4, 2, ROWS=32), sm_90=Settings(8, 3, ROWS=128))

    launch(_kernel, lambda s: (ceil_div(rows, s["ROWS"]),), _TILES, matrix(x), matrix(out), WIDTH=64)

`tilefuse tune`, or TILEFUSE_AUTOTUNE=1, times variations of the table's settings: see `autotuning`. That runs
the kernel many times, so no kernel may read a buffer that it writes.

tests/kernels/test_compile.py compiles, ahead of time, whatever the launchers launch under `recording`. An op
joins it through `compile_cases` in tilefuse/opinfo/<op>.py, which call its launchers on meta tensors.

A tuple argument that holds tuples may hold nothing else, but for Nones at its end. Otherwise Triton 3.6 loses
the inner tuples' constants, such as a stride of 1.

A kernel is a jit function whose name ends in `_kernel`. Each must be launched by some `CompileCase`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch

from tilefuse.backends.tuning.designs import tf32_enabled
from tilefuse.kernels import autotuning


class Chip(NamedTuple):
    architecture: str  # a table's entry
    processors: int


# A100, L40S and H100. sm_86 has the 99 KB of shared memory of sm_89, and shares its entry.
CHIPS = {"sm_80": Chip("sm_80", 108), "sm_89": Chip("sm_89", 142), "sm_90": Chip("sm_90", 132)}
_ARCHITECTURES = {(8, 0): "sm_80", (8, 6): "sm_89", (8, 9): "sm_89", (9, 0): "sm_90"}
_INTERPRETER = Chip("sm_90", 8)  # few processors, so that small tests run both split and whole loops


class Settings(dict[str, Any]):
    """Warps a program, pipeline stages, the block sizes by their constexpr names, and perhaps `maxnreg`."""

    def __init__(self, warps: int = 4, stages: int = 2, **blocks: int) -> None:
        super().__init__(blocks, num_warps=warps, num_stages=stages)


class Table:
    """A kernel's settings by architecture. A missing entry is that of the next smaller shared memory.

    A program may have 227 KB of it on sm_90, 163 on sm_80 and 99 on sm_89. `default` should fit in 64.
    """

    def __init__(
        self,
        default: Settings,
        *,
        sm_89: Settings | None = None,
        sm_80: Settings | None = None,
        sm_90: Settings | None = None,
    ) -> None:
        self.entries = {"default": default, "sm_89": sm_89 or default}
        self.entries["sm_80"] = sm_80 or self.entries["sm_89"]
        self.entries["sm_90"] = sm_90 or self.entries["sm_80"]

    def on(self, device: torch.device) -> Settings:
        """For a launcher whose buffers depend on a block size. It then pins that size: see `launch`."""
        return self.entries[chip(device).architecture]


class Launch(NamedTuple):
    """`kernel[grid](*arguments, **keywords)`."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def run(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.keywords)


Grid = tuple[int, ...] | Callable[[dict[str, Any]], tuple[int, ...]]

_recording: ContextVar[tuple[Chip, list[Launch]] | None] = ContextVar("recording", default=None)


def launch(kernel: Any, grid: Grid, table: Table, *arguments: Any, **constants: Any) -> None:
    """Runs `kernel` on the current stream of the device of its first argument, a tensor or a `Matrix`.

    `grid` is a tuple, or a function of the settings and `constants` in one dict. A constant overrides the
    table's setting of that name, and is not tuned. A kernel with a PRECISION parameter gets `precision()`.
    """
    first = arguments[0]
    while isinstance(first, tuple):
        first = first[0]
    device, recorded = first.device, _recording.get()
    if "PRECISION" in kernel.arg_names and "PRECISION" not in constants:
        constants["PRECISION"] = precision()

    def plan(settings: dict[str, Any]) -> Launch:
        keywords = settings | constants
        programs = grid(keywords) if callable(grid) else grid
        if programs[0] >= 2**31 or (len(programs) > 1 and max(programs[1:]) > 65535):
            raise ValueError(f"the tensors are too large for {kernel.__name__}: a grid of {programs}")
        return Launch(kernel, programs, arguments, keywords)

    planned = plan(table.entries[(recorded[0] if recorded else _chip_of(device)).architecture])
    if recorded is not None:
        recorded[1].append(autotuning.tuned(planned, plan, table, first))
    elif not first.is_cuda:
        with np.errstate(all="ignore"):  # the interpreter would warn of what a GPU does in masked lanes
            planned.run()
    elif device.index == torch.cuda.current_device():  # switching costs as much as the rest of this function
        autotuning.tuned(planned, plan, table, first).run()
    else:
        with torch.cuda.device(device):
            autotuning.tuned(planned, plan, table, first).run()


@contextlib.contextmanager
def recording(architecture: str) -> Iterator[list[Launch]]:
    """Pretends that every device is this one of `CHIPS`, and lists the launches instead of running them."""
    launches: list[Launch] = []
    token = _recording.set((CHIPS[architecture], launches))
    try:
        yield launches
    finally:
        _recording.reset(token)


def chip(device: torch.device) -> Chip:
    """The device's architecture and its number of multiprocessors."""
    if (recorded := _recording.get()) is not None:
        return recorded[0]
    return _chip_of(device)


def precision() -> str:
    """How `tiles.dot` multiplies float32: as torch's own matrix products do."""
    return "tf32" if tf32_enabled() else "ieee"


def ceil_div(count: int, block: int) -> int:
    """`triton.cdiv`, without the microseconds that its wrapper costs on the host."""
    return -(-count // block)


@functools.lru_cache(maxsize=1024)
def block_size(count: int, maximum: int, minimum: int = 16) -> int:
    """The power of two that holds `count`, kept within the bounds. `tiles.dot` needs 16 or more."""
    return max(minimum, min(maximum, 1 << (count - 1).bit_length()))


@functools.cache
def _chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return _INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    capability = None if torch.version.hip else (properties.major, properties.minor)
    return Chip(_ARCHITECTURES.get(capability or (0, 0), "default"), properties.multi_processor_count)
