"""The device, the precision and the ranks of a run, through Accelerate."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import broadcast_object_list, gather_object, patch_environment

from tilefuse.methods.base import Method
from tilefuse.training.convolutions import widen_lone_pixels
from tilefuse.training.recipe import Recipe
from tilefuse.training.step import Learner
from tilefuse.utils.checks import check_choice
from tilefuse.utils.devices import find_device, quick_in_bfloat16
from tilefuse.utils.distributed import or_world

T = TypeVar("T")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Hardware:
    """Made by `open_hardware`. Every rank calls the methods that involve the others, in the same order."""

    def __init__(self, state: PartialState) -> None:
        self.device: torch.device = state.device
        self.rank: int = state.process_index
        self.ranks: int = state.num_processes
        if self.ranks == 1 and or_world(None) is not None:
            raise ValueError(
                "torch.distributed has several ranks, but no LOCAL_RANK: start them with torchrun"
            )

    def choose_precision(self, precision: str) -> str:
        check_choice("precision", precision, PRECISIONS)
        if precision == "fp16" and self.device.type == "cpu":
            raise ValueError("precision fp16 needs a GPU; a CPU trains in fp32 or bf16")
        if precision != "auto":
            return precision
        return "bf16" if all(self.gather(quick_in_bfloat16(self.device))) else "fp32"

    def learner(self, method: Method, recipe: Recipe, precision: str) -> Learner:
        """Moves the method to the device, and wraps it for mixed precision and DDP."""
        # A broadcast at each step would send a queue that is alike everywhere, and change it under autograd.
        options = DistributedDataParallelKwargs(broadcast_buffers=False)
        accelerator = Accelerator(
            cpu=self.device.type == "cpu",
            mixed_precision="no" if precision == "fp32" else precision,
            kwargs_handlers=[options],
        )
        if self.device.type == "cpu" and precision == "bf16":
            widen_lone_pixels(method)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            replica = accelerator.prepare_model(method)
        accelerator.unwrap_model(replica, keep_fp32_wrapper=False)  # the step opens autocast itself
        return Learner(
            method,
            recipe,
            replica=replica,
            autocast=accelerator.autocast,
            scaler=accelerator.scaler,
            view_dtype=_AUTOCAST_DTYPES.get(precision) if self.device.type == "cuda" else None,
        )

    def gather(self, value: T) -> list[T]:
        return gather_object([value])

    def on_all(self, work: Callable[[], T]) -> T:
        """`work()`. If it refuses on any rank, all raise, so that none is left waiting."""
        try:
            result = work()
        except (ValueError, OSError, FloatingPointError) as error:
            self.gather(error)
            raise
        errors: list[Exception | None] = self.gather(None)
        for elsewhere in errors:
            if elsewhere is not None:
                raise elsewhere
        return result

    def on_first(self, work: Callable[[], T]) -> T:
        """The first rank's `work()` or its error, on all. The others need not see its files."""
        return broadcast_object_list([self.on_all(lambda: work() if self.rank == 0 else None)])[0]

    def largest(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks."""
        if self.ranks == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()

    def describe(self, precision: str) -> dict[str, Any]:
        """What decides a run's rounding."""
        threads = {"threads": torch.get_num_threads()} if self.device.type == "cpu" else {}
        return {"device": self.device.type, "precision": precision, "ranks": self.ranks, **threads}


@contextlib.contextmanager
def open_hardware(device: str | torch.device) -> Iterator[Hardware]:
    """Joins torchrun's ranks. Accelerate's state belongs to the whole process, so a run sets it aside."""
    chosen = find_device(device)
    if chosen.index is not None and "LOCAL_RANK" in os.environ:
        raise ValueError(f"under torchrun each rank takes its own GPU, so device must be cuda; got {chosen}")
    states = [kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)]
    before = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        with patch_environment(**{"accelerate_torch_device": chosen} if chosen.index is not None else {}):
            hardware = Hardware(PartialState(cpu=chosen.type == "cpu"))
        with torch.accelerator.device_index(hardware.device.index if chosen.type != "cpu" else None):
            yield hardware
    finally:
        for state, old in zip(states, before, strict=True):
            state.clear()
            state.update(old)
