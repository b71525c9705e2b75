"""The device, the precision and the ranks of a run, through Accelerate."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, AutocastKwargs, DistributedDataParallelKwargs
from accelerate.state import PartialState
from accelerate.utils import broadcast_object_list, gather_object, patch_environment

from tilefuse.methods.base import Method
from tilefuse.training.convolutions import widen_lone_pixels
from tilefuse.training.recipe import Recipe
from tilefuse.training.step import TrainStep
from tilefuse.utils.checks import check_choice
from tilefuse.utils.devices import find_device, has_fast_bfloat16
from tilefuse.utils.distributed import group_or_world
from tilefuse.utils.private_apis import fresh_accelerate_state

T = TypeVar("T")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class DistributedContext:
    """One process's device and rank, and collectives, which every rank must call in the same order."""

    def __init__(self, state: PartialState) -> None:
        self.device: torch.device = state.device
        self.rank: int = state.process_index
        self.world_size: int = state.num_processes
        if self.world_size == 1 and group_or_world(None) is not None:
            raise ValueError(
                "torch.distributed has several ranks, but no LOCAL_RANK: start them with torchrun"
            )

    def choose_precision(self, precision: str) -> str:
        check_choice("precision", precision, PRECISIONS)
        if precision == "fp16" and self.device.type == "cpu":
            raise ValueError("precision fp16 needs a GPU; a CPU trains in fp32 or bf16")
        if precision != "auto":
            return precision
        return "bf16" if all(self.all_gather(has_fast_bfloat16(self.device))) else "fp32"

    def prepare(self, method: Method, recipe: Recipe, precision: str, fsdp: bool = False) -> TrainStep:
        """Moves the method to the device, and wraps it for mixed precision, and for DDP or FSDP2."""
        if fsdp and self.world_size == 1:
            raise ValueError(
                "fsdp shards the method across ranks, and there is only one: start with torchrun"
            )
        if fsdp:
            from tilefuse.training import fsdp as sharding  # not every build of torch can import it

            sharding.check_shardable(method, recipe, precision)
        # Queues are equal on all ranks already, and a broadcast would overwrite what autograd has saved.
        options = DistributedDataParallelKwargs(broadcast_buffers=False)
        # Autocast's cache would keep a whole copy of every sharded weight.
        caching = AutocastKwargs(cache_enabled=not fsdp)
        accelerator = Accelerator(
            cpu=self.device.type == "cpu",
            mixed_precision="no" if precision == "fp32" else precision,
            kwargs_handlers=[options, caching],
        )
        if self.device.type == "cpu" and precision == "bf16":
            widen_lone_pixels(method)
        if fsdp:
            sharding.shard(method, self.device)
            replica = method
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                replica = accelerator.prepare_model(method)
            accelerator.unwrap_model(replica, keep_fp32_wrapper=False)  # the step opens autocast itself
        return (sharding.ShardedTrainStep if fsdp else TrainStep)(
            method,
            recipe,
            replica=replica,
            autocast=accelerator.autocast,
            scaler=accelerator.scaler,
            view_dtype=_AUTOCAST_DTYPES.get(precision) if self.device.type == "cuda" else None,
        )

    def unshard(self, method: Method) -> None:
        """Makes a sharded method whole, so that one rank can use it alone. Without FSDP it does nothing."""
        if self.world_size > 1:
            from tilefuse.training.fsdp import unshard

            unshard(method)

    def all_gather(self, value: T) -> list[T]:
        return gather_object([value])

    def on_all(self, function: Callable[[], T]) -> T:
        """Calls `function` on every rank. If it raises on any, all raise, so that none is left waiting."""
        try:
            result = function()
        except (ValueError, OSError, FloatingPointError) as error:
            self.all_gather(error)
            raise
        errors: list[Exception | None] = self.all_gather(None)
        for remote_error in errors:
            if remote_error is not None:
                raise remote_error
        return result

    def on_main(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0. Every rank gets its result or its error."""
        return broadcast_object_list([self.on_all(lambda: function() if self.rank == 0 else None)])[0]

    def max(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def mean(self, tensor: torch.Tensor) -> torch.Tensor:
        """The elementwise mean over the ranks."""
        tensor = tensor / self.world_size
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def describe(self, precision: str) -> dict[str, Any]:
        """run.json's `hardware`: what decides a run's rounding."""
        threads = {"threads": torch.get_num_threads()} if self.device.type == "cpu" else {}
        return {"device": self.device.type, "precision": precision, "ranks": self.world_size, **threads}


def _backend(device: torch.device) -> str | None:
    """Gloo beside NCCL lets the ranks exchange their batch sizes without waiting for the GPUs.

    Across machines, gloo may choose an address that the others cannot reach, so it must be told which.
    """
    if device.type != "cuda" or "LOCAL_RANK" not in os.environ:
        return None
    if not (dist.is_nccl_available() and dist.is_gloo_available()):
        return None
    one_machine = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    return "cpu:gloo,cuda:nccl" if one_machine or "GLOO_SOCKET_IFNAME" in os.environ else None


@contextlib.contextmanager
def distributed_context(device: str | torch.device) -> Iterator[DistributedContext]:
    """Joins torchrun's process group, if there is one, and makes this rank's GPU the current one."""
    chosen = find_device(device)
    if chosen.index is not None and "LOCAL_RANK" in os.environ:
        raise ValueError(f"under torchrun each rank takes its own GPU, so device must be cuda; got {chosen}")
    with fresh_accelerate_state():
        with patch_environment(**{"accelerate_torch_device": chosen} if chosen.index is not None else {}):
            context = DistributedContext(PartialState(cpu=chosen.type == "cpu", backend=_backend(chosen)))
        with torch.accelerator.device_index(context.device.index if chosen.type != "cpu" else None):
            yield context
