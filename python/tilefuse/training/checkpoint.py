"""A run's whole state, as one safetensors file. docs/training.md gives the format."""

import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tilefuse.training.data import TrainingData
from tilefuse.training.distributed import DistributedContext
from tilefuse.training.logger import Logger
from tilefuse.training.state import TrainerState
from tilefuse.training.step import TrainStep
from tilefuse.utils.distributed import is_dtensor
from tilefuse.utils.files import staged
from tilefuse.utils.tensor_files import TensorFormat, UnreadableFileError, cpu_copy

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

MIN_INTERVAL = 30  # seconds between checkpoints, by default
MAX_OVERHEAD = 0.02  # the fraction of the time that they may take, by default


class Checkpointer:
    """Every rank calls `save` and `restore`. Only rank 0 touches the file."""

    def __init__(
        self,
        path: Path,
        train_step: TrainStep,
        state: TrainerState,
        data: TrainingData,
        logger: Logger,
        distributed: DistributedContext,
        interval: float | None,
        run: dict[str, Any],
    ) -> None:
        """`run` is what decides the weights. It is stored, so that another run's checkpoint is refused."""
        self.run = run
        self.path, self.train_step, self.state, self.data = path, train_step, state, data
        self.logger, self.distributed, self.interval = logger, distributed, interval
        self.step = 0  # of the checkpoint on disk
        self._schedule_next(duration=0)

    def is_due(self) -> bool:
        return self.state.seconds >= self._due_at

    def save(self, export: Callable[[int], None]) -> None:
        """`export` is called with the step, once the checkpoint is written. It counts as overhead too."""
        started, state, scaler = time.monotonic(), self.state, self.train_step.scaler
        self.data.gather_unreadable()
        header = {
            "step": state.step,
            "seconds": state.seconds,
            "loss": state.loss,
            "unreadable": self.data.unreadable,
            "scaler": scaler.state_dict() if scaler else None,
            "run": self.run,
        }
        tensors = _collect_tensors(self.train_step, self.distributed)
        self.logger.sync()
        self.distributed.on_main(lambda: _write(self.path, header, tensors))
        self.step = state.step
        export(state.step)
        self._schedule_next(*self.distributed.max(time.monotonic() - started))

    def restore(self) -> None:
        """Does nothing if the run was stopped before its first checkpoint."""
        on_main: dict[str, Tensor] = {}

        def read() -> tuple[dict[str, Any], dict[str, Tensor]]:
            header, tensors = read_checkpoint(self.path)
            on_main.update(tensors)
            return header, {name: x.to("meta") for name, x in tensors.items()}

        stored = self.distributed.on_main(lambda: read() if self.path.exists() else None)
        if stored is None:
            return
        header, tensors = stored
        if others := [name for name, x in header.get("run", {}).items() if self.run.get(name, x) != x]:
            raise ValueError(f"cannot resume: {self.path} is of a run with another {', '.join(others)}")
        tensors |= on_main
        if self.distributed.world_size > 1:
            _broadcast_tensors(tensors, self.train_step.method, self.distributed.device)
        _load_tensors(self.train_step, tensors, self.distributed.rank)
        if self.train_step.scaler and header["scaler"]:
            self.train_step.scaler.load_state_dict(header["scaler"])
        state = self.state
        state.step, state.seconds, state.loss = header["step"], header["seconds"], header["loss"]
        self.step, self.data.unreadable = state.step, header["unreadable"]
        self._schedule_next(duration=0)

    def describe(self) -> str:
        return f"{self.path} holds step {self.step}" if self.step else "there is no checkpoint yet"

    def _schedule_next(self, duration: float) -> None:
        """`duration` is how long the last checkpoint took, in seconds."""
        interval = max(MIN_INTERVAL, duration / MAX_OVERHEAD) if self.interval is None else self.interval
        self._due_at = self.state.seconds + duration + interval


def _collect_tensors(train_step: TrainStep, distributed: DistributedContext) -> dict[str, Tensor]:
    method = train_step.method
    tensors = {f"method/{name}": x for name, x in method.state_dict().items()}
    for name, parameter in method.named_parameters():
        for key, value in train_step.optimizer.state.get(parameter, {}).items():
            if value is not None:
                tensors[f"optimizer/{name}/{key}"] = value
    if distributed.world_size > 1:
        tensors = whole_tensors(tensors, distributed)
        for rank, buffers in enumerate(distributed.all_gather(_rank_specific_buffers(method))):
            tensors |= {f"rank{rank}/{name}": x for name, x in buffers.items()}
    return tensors


def whole_tensors(tensors: dict[str, Tensor], distributed: DistributedContext) -> dict[str, Tensor]:
    """Gathers the sharded ones on rank 0's host, one at a time, since the device may not hold them all."""
    target = "cpu" if distributed.rank == 0 else "meta"
    return {
        name: cast("DTensor", x).full_tensor().to(target) if is_dtensor(x) else x
        for name, x in tensors.items()
    }


def _rank_specific_buffers(method: nn.Module) -> dict[str, Tensor]:
    """The buffers that differ from rank 0's, such as BatchNorm's statistics."""
    buffers = {}
    for name, buffer in method.state_dict(keep_vars=True).items():
        if not isinstance(buffer, nn.Parameter):
            on_main = buffer.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(on_main, 0)
            if not torch.equal(on_main, buffer):
                buffers[name] = cpu_copy(buffer)
    return buffers


def _broadcast_tensors(tensors: dict[str, Tensor], method: nn.Module, device: torch.device) -> None:
    """Replaces the other ranks' meta tensors by rank 0's values. Under FSDP a rank keeps only its shards."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    current = method.state_dict()
    for entry, tensor in tensors.items():
        whole = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
        dist.broadcast(whole, 0)
        like = current.get(entry.split("/")[1])  # "method/NAME" or "optimizer/NAME/KEY"
        if isinstance(like, DTensor) and whole.ndim:
            sharded = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
            tensors[entry] = sharded.clone()  # a view would keep the whole tensor
        else:
            tensors[entry] = whole.cpu()


def load_method(method: nn.Module, tensors: dict[str, Tensor]) -> None:
    # The checksum covers the bytes and not their dtype, and `load_state_dict` would cast them.
    for name, own in method.state_dict().items():
        if name in tensors and tensors[name].dtype != own.dtype:
            raise ValueError(f"the checkpoint is damaged: {name} is {tensors[name].dtype}, not {own.dtype}")
    try:
        method.load_state_dict(tensors)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise ValueError(f"the checkpoint does not fit the run's settings: {cause}") from error


def _load_tensors(train_step: TrainStep, tensors: dict[str, Tensor], rank: int) -> None:
    def under(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}

    load_method(train_step.method, under("method/") | under(f"rank{rank}/"))
    parameters = dict(train_step.method.named_parameters())
    for entry, saved in under("optimizer/").items():
        name, _, key = entry.rpartition("/")
        parameter = parameters[name]
        if saved.dtype != (torch.float32 if key == "step" else parameter.dtype):
            raise ValueError(f"the checkpoint is damaged: {entry} is {saved.dtype}")
        if saved.shape != (() if key == "step" else parameter.shape):
            raise ValueError(f"the checkpoint is damaged: {entry} has the shape {tuple(saved.shape)}")
        # Fused optimizers ignore strides, so a moment must have its parameter's memory layout.
        value = saved.to(parameter.device) if key == "step" else torch.empty_like(parameter).copy_(saved)
        train_step.optimizer.state[parameter][key] = value


def _write(path: Path, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    tensors = {name: cpu_copy(x) for name, x in tensors.items()}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise FloatingPointError(f"{name} is not finite after step {header['step']}")
    with staged(path.parent) as stage:
        FORMAT.write(stage / path.name, header, tensors)


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        return FORMAT.read(path)
    except UnreadableFileError as error:
        raise ValueError(
            f"{path} is damaged ({error}): restore a copy, or delete it to start from the first step"
        ) from error


def _checksum(state: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(state.encode())
    for name in sorted(tensors):
        total = zlib.crc32(name.encode(), total)
        total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


FORMAT = TensorFormat(1, "tilefuse_format", "state", "crc32", _checksum)
