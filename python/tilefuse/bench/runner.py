"""Runs cases: checks each contender against ours, times them all, then measures their memory."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tilefuse.bench import ceilings
from tilefuse.bench.allocator import DEFAULT, pages_kept
from tilefuse.bench.cases import DEMO_OPS, select_cases
from tilefuse.bench.kernel_time import kernel_seconds
from tilefuse.bench.memory import peak_bytes
from tilefuse.bench.results import OURS, Measurement, Result
from tilefuse.bench.timing import time_steps
from tilefuse.bench.workload import DisagreementError, Step, Workload, explain
from tilefuse.opinfo.core.case import DTYPES, Case
from tilefuse.opinfo.core.peers import Peer


def run_cases(
    device: str | torch.device = "cpu",
    *,
    only: Sequence[str] = (),
    quick: bool = False,
    compiled: bool = True,
    seconds: float | None = None,
    keep_pages: bool = True,
    on_start: Callable[[Case], object] = lambda case: None,
) -> list[Result]:
    """Runs a device's cases. A contender that fails is recorded with the reason, and the run goes on.

    Args:
        device: the CPU, in float32, or a CUDA device, in bfloat16 unless a case's name says otherwise.
        only: which ops or cases, as for `select_cases`.
        quick: runs one small case of each op.
        compiled: whether to run the torch.compile peers, which take long to build.
        seconds: about how long to time each contender. By default 2, or 0.2 if `quick`.
        keep_pages: on the CPU, lets the peers reuse the pages of freed tensors, as we do. If False, they get
            PyTorch's default allocator, and each large tensor pays for page faults. Measure that in a new
            process: a run that kept pages leaves free blocks in the heap, which tensors then reuse.
        on_start: called before each case, to show progress.

    Example:
        >>> from tilefuse.bench import run_cases
        >>> (result,) = run_cases(only=["poly"], quick=True, compiled=False, seconds=0.01)
        >>> result.title, list(result.ratios)
        ('poly B=1024 H=512', ['eager'])
    """
    device = checked_device(device)
    seconds = (0.2 if quick else 2.0) if seconds is None else seconds
    results = []
    for case in select_cases(device.type, only=only, quick=quick):
        on_start(case)
        results.append(run_case(case, device, seconds=seconds, compiled=compiled, keep_pages=keep_pages))
    return _with_highest_ceilings(results) if device.type == "cpu" else results


def _with_highest_ceilings(results: list[Result]) -> list[Result]:
    """A shared machine's speed varies, so every result gets the highest ceiling measured during the run."""
    highest: dict[str, float] = {}
    for result in results:
        highest[result.work_unit] = max(highest.get(result.work_unit, 0), result.ceiling or 0)
    return [replace(x, ceiling=highest[x.work_unit]) if x.ceiling else x for x in results]


def quick_results() -> list[Result]:
    """Times a small case of each op of `tilefuse demo` against its eager peers on the CPU.

    Raises:
        RuntimeError: a contender could not be timed.

    Example:
        >>> from tilefuse.bench import quick_results
        >>> [result.op for result in quick_results()]
        ['nt_xent', 'info_nce', ..., 'dual_stream']
    """
    results = []
    for case in select_cases("cpu", only=DEMO_OPS, quick=True):
        eager = [peer for peer in case.peers if peer.eager]
        result = run_case(replace(case, peers=eager), torch.device("cpu"), seconds=0.1, time_alone=True)
        for contender in result.contenders:
            if contender.absence:
                raise RuntimeError(f"{contender.name} could not be timed on {case}: {contender.absence}")
        results.append(result)
    return results


def run_case(
    case: Case,
    device: torch.device,
    *,
    seconds: float,
    compiled: bool = True,
    time_alone: bool = False,
    keep_pages: bool = True,
) -> Result:
    """Runs one case: checks the peers against our results, then measures everyone's time and memory.

    Args:
        case: one of `select_cases()`.
        device: the CPU or a CUDA device.
        seconds: about how long to time each contender.
        compiled: whether to run the torch.compile peers.
        time_alone: measures only the time, and skips the memory, the kernel times and the ceiling.
        keep_pages: as for `run_cases`.

    Example:
        >>> import torch
        >>> from tilefuse.bench import run_case, select_cases
        >>> (case,) = select_cases(only=["poly"], quick=True)
        >>> result = run_case(case, torch.device("cpu"), seconds=0.01, compiled=False, time_alone=True)
        >>> result.ratio > 0, result.absent_peers
        (True, ['torch.compile'])
    """
    dtype = case.dtype or DTYPES[device.type]
    result = partial(
        Result,
        case.op,
        case.name,
        str(device),
        str(dtype).removeprefix("torch."),
        target=case.target,
        work=case.flops or case.traffic * dtype.itemsize,
        work_unit="FLOP" if case.flops else "B",
        tf32=case.tf32,
    )
    pages = pages_kept() if keep_pages and device.type == "cpu" else contextlib.nullcontext(DEFAULT)
    with case.precision():
        try:
            workload = Workload(case, device)
            steps, contenders = _prepare_contenders(workload, case.peers, compiled)
            with pages as allocator:
                timings = time_steps(steps, device, seconds)
            for name, samples in timings.items():
                peak = None if time_alone else peak_bytes(steps[name], device)
                contenders[name] = _measured(contenders[name], samples, peak)
            if device.type == "cuda" and not time_alone:
                gc.collect()  # an old autograd graph would tie the gradients to a stream outside the capture
                for name, step in steps.items():
                    kernels, timer = kernel_seconds(step, device, seconds)
                    contenders[name] = replace(contenders[name], kernel_seconds=kernels, kernel_timer=timer)
        except Exception as error:  # record it, and go on with the other cases
            return result(Measurement(OURS, absence=explain(error)))
        if time_alone:
            ceiling = None
        elif case.flops:
            ceiling = ceilings.flops_per_second(device, dtype, case.tf32)
        else:
            ceiling = ceilings.bytes_per_second(device)
    ours, *peers = contenders.values()
    return result(ours, peers, output_bytes=workload.output_bytes, ceiling=ceiling, allocator=allocator)


def _prepare_contenders(
    workload: Workload, peers: Sequence[Peer], compiled: bool
) -> tuple[dict[str, Step], dict[str, Measurement]]:
    """The steps that run and agree with ours, and an entry for every contender, ours first."""
    steps, contenders = {OURS: workload.ours}, {OURS: Measurement(OURS)}
    for peer in peers:
        absence, disagrees = None, False
        if peer.compiles and not compiled:
            absence = "skipped"
        else:
            try:
                steps[peer.name] = workload.peer_step(peer)
            except Exception as error:
                absence, disagrees = explain(error), isinstance(error, DisagreementError)
        contenders[peer.name] = Measurement(peer.name, absence=absence, disagrees=disagrees)
    return steps, contenders


def _measured(entry: Measurement, samples: list[float], peak: int | None) -> Measurement:
    low, median, high = np.percentile(samples, [25, 50, 75]).tolist()
    spread = (high - low) / median if len(samples) > 1 else None
    return replace(entry, seconds=median, spread=spread, rounds=len(samples), peak_bytes=peak)


def checked_device(name: str | torch.device) -> torch.device:
    """Parses a device name. Raises ValueError unless it is the CPU or a CUDA device that is present."""
    kind, colon, index = str(name).partition(":")
    if kind not in DTYPES or (colon and not index.isdecimal()):
        raise ValueError(f"device must be cpu, cuda or cuda:N; got {str(name)!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name}, but PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device(kind, int(index)) if colon else torch.device(kind)
