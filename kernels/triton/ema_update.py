"""`average.lerp_(parameter, weight)` for a list of tensors in one launch, through a table of their addresses.

The table is int64. First come two numbers for each program: the offset of its pair's entry, and its first
element. Then an entry for each pair: the average's address, the parameter's, numel, ndim, and for each
dimension, innermost first, (size, the average's stride, the parameter's stride).
"""

import collections
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import triton
import triton.language as tl
from tilefuse.kernels.launch import Launch, Settings, Table, ceil_div, launch
from tilefuse.kernels.tiles import load_scalar, round_to, to_int64

CHUNK = 16384  # elements for each program
_SETTINGS = Settings(4, 1, BLOCK=2048, TAIL=256)
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# The two addresses, the shape, and the two strides.
Pair = tuple[int, int, tuple[int, ...], tuple[int, ...], tuple[int, ...]]

_MAX_TABLES = 16
_tables: dict[tuple[torch.device, tuple[Pair, ...]], tuple[Tensor, int]] = {}  # the last used comes last
_captured: list[Tensor] = []  # tables that a CUDA graph reads at each replay, so never freed


def update(averages: Sequence[Tensor], parameters: Sequence[Tensor], weight: Tensor) -> None:
    # Tied weights list an average twice. Its second update must follow the first, in a launch of its own.
    launches: dict[int, list[Pair]] = collections.defaultdict(list)
    seen: dict[int, int] = {}
    for average, parameter in zip(averages, parameters, strict=True):
        address = average.data_ptr()
        repeat = seen[address] = seen.get(address, -1) + 1
        launches[repeat].append(
            (address, parameter.data_ptr(), average.shape, average.stride(), parameter.stride())
        )

    device, scalar = averages[0].device, weight.item() if weight.is_cpu else weight
    constants = {"AVERAGE": _DTYPES[averages[0].dtype], "PARAMETER": _DTYPES[parameters[0].dtype]}
    for pairs in launches.values():
        if device.type == "cuda":
            with torch.cuda.device(device):
                table, programs = _table_on_gpu(tuple(pairs), device)
                # Not `launch`: its autotuning would repeat the update.
                Launch(_lerp_kernel, (programs,), (table, scalar, CHUNK), _SETTINGS | constants).run()
        else:
            table, programs = _table(pairs)
            launch(_lerp_kernel, (programs,), Table(_SETTINGS), table.to(device), scalar, CHUNK, **constants)
    torch.autograd.graph.increment_version(averages)


def _table_on_gpu(pairs: tuple[Pair, ...], device: torch.device) -> tuple[Tensor, int]:
    """A model's addresses do not change between steps, so its table is copied to the GPU once."""
    key, capturing = (device, pairs), torch.cuda.is_current_stream_capturing()
    if key in _tables:
        table, programs = _tables.pop(key)
    else:
        on_host, programs = _table(pairs)
        on_host = on_host.pin_memory()
        table = on_host.to(device, non_blocking=True)
        if capturing:  # the copy happens only in a replay, so no other call may use this table
            _captured.extend((on_host, table))
            return table, programs
    _tables[key] = table, programs
    if len(_tables) > _MAX_TABLES:
        del _tables[next(iter(_tables))]
    if capturing:
        _captured.append(table)
    else:
        table.record_stream(torch.cuda.current_stream())
    return table, programs


def _table(pairs: Sequence[Pair]) -> tuple[Tensor, int]:
    """The table on the host, and the number of programs."""
    entries: list[int] = []
    starts, chunks = [], []
    for average, parameter, shape, *strides in pairs:
        dimensions, count = _dimensions(shape, *strides), torch.Size(shape).numel()
        starts.append(len(entries))
        chunks.append(ceil_div(count, CHUNK))
        entries += [average, parameter, count, len(dimensions), *(x for each in dimensions for x in each)]
    programs = sum(chunks)
    firsts = np.concatenate([np.arange(count) * CHUNK for count in chunks])
    directory = np.stack([np.repeat(starts, chunks) + 2 * programs, firsts], 1)
    return torch.from_numpy(np.concatenate([directory.ravel(), entries], dtype=np.int64)), programs


def _dimensions(
    shape: Sequence[int], average_strides: Sequence[int], parameter_strides: Sequence[int]
) -> list[list[int]]:
    """Sizes and strides in the order of the average's memory, coalesced where both tensors allow it."""
    merged: list[list[int]] = []
    for stride, other, size in sorted(zip(average_strides, parameter_strides, shape, strict=True)):
        if size == 1:
            continue
        if merged and [stride, other] == [merged[-1][0] * step for step in merged[-1][1:]]:
            merged[-1][0] *= size
        else:
            merged.append([size, stride, other])
    return merged or [[1, 1, 1]]


@triton.jit
def _lerp(average: tl.tensor, parameter: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """`torch.lerp`'s formula, which starts from the nearer end, so that weights of 0 and 1 are exact."""
    start, end = average.to(tl.float32), parameter.to(tl.float32)
    result = tl.where(weight < 0.5, start, end) + tl.where(weight < 0.5, weight, weight - 1) * (end - start)
    return round_to(result, average.dtype)


@triton.jit
def _lerp_kernel(
    table: tl.tensor,
    scalar: tl.tensor,
    chunk: int,
    AVERAGE: tl.constexpr,
    PARAMETER: tl.constexpr,
    BLOCK: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    header = table + 2 * to_int64(tl.program_id(0))
    entry, begin = table + tl.load(header), tl.multiple_of(tl.load(header + 1), BLOCK)
    average_address, parameter_address = tl.load(entry), tl.load(entry + 1)
    end, ndim = tl.minimum(begin + chunk, tl.load(entry + 2)), tl.load(entry + 3)
    weight = load_scalar(scalar)

    dense = (ndim == 1) & (tl.load(entry + 5) == 1) & (tl.load(entry + 6) == 1)
    if dense & ((average_address | parameter_address) % 16 == 0):
        aligned_average = tl.multiple_of(average_address.to(tl.pointer_type(AVERAGE)), 16)
        aligned_parameter = tl.multiple_of(parameter_address.to(tl.pointer_type(PARAMETER)), 16)
        blocks = (end - begin) // BLOCK
        for block in range(blocks):
            offsets = begin + block * BLOCK + tl.arange(0, BLOCK)
            result = _lerp(tl.load(aligned_average + offsets), tl.load(aligned_parameter + offsets), weight)
            tl.store(aligned_average + offsets, result)
        begin += blocks * BLOCK

    # A dense pair's tail, and all of a strided or misaligned pair: an address is computed for each element.
    for first in range(begin, end, TAIL):
        flat = first + tl.arange(0, TAIL)
        mask = flat < end
        averages = average_address.to(tl.pointer_type(AVERAGE)) + tl.zeros((TAIL,), tl.int64)
        parameters = parameter_address.to(tl.pointer_type(PARAMETER)) + tl.zeros((TAIL,), tl.int64)
        for dimension in range(ndim):
            size = tl.load(entry + 4 + 3 * dimension)
            index, flat = flat % size, flat // size
            averages += index * tl.load(entry + 5 + 3 * dimension)
            parameters += index * tl.load(entry + 6 + 3 * dimension)
        values = tl.load(averages, mask=mask, other=0.0), tl.load(parameters, mask=mask, other=0.0)
        tl.store(averages, _lerp(values[0], values[1], weight), mask=mask)
