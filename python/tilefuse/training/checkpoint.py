"""A learner's whole state, as one safetensors file. docs/training.md gives the format."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilefuse.training.hardware import Hardware
from tilefuse.training.step import Learner
from tilefuse.utils.files import staged
from tilefuse.utils.tensor_files import TensorFormat, UnreadableFileError, cpu_copy


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    state: dict[str, Any]  # the loop's, and the loss scaler's

    def save(self, path: Path) -> None:
        tensors = {name: cpu_copy(x) for name, x in self.tensors.items()}
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise FloatingPointError(f"{name} is not finite after step {self.state['step']}")
        with staged(path.parent) as stage:
            FORMAT.write(stage / path.name, self.state, tensors)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            state, tensors = FORMAT.read(path)
        except UnreadableFileError as error:
            raise ValueError(
                f"{path} is damaged ({error}): restore a copy, or delete it to start from the first step"
            ) from error
        return cls(tensors, state)

    @classmethod
    def capture(cls, learner: Learner, hardware: Hardware, state: dict[str, Any]) -> "Checkpoint":
        """Every rank calls it. The result shares the learner's memory."""
        tensors = {f"method/{name}": x for name, x in learner.method.state_dict().items()}
        for name, parameter in learner.method.named_parameters():
            for key, value in learner.optimizer.state.get(parameter, {}).items():
                if value is not None:
                    tensors[f"optimizer/{name}/{key}"] = value
        if hardware.ranks > 1:
            for rank, buffers in enumerate(hardware.gather(_own_buffers(learner))):
                tensors |= {f"rank{rank}/{name}": x for name, x in buffers.items()}
        return cls(tensors, state | {"scaler": learner.scaler.state_dict() if learner.scaler else None})

    def restore(self, learner: Learner, rank: int) -> None:
        try:
            learner.method.load_state_dict(self._under("method/") | self._under(f"rank{rank}/"))
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise ValueError(f"the checkpoint does not fit the run's settings: {cause}") from error
        parameters = dict(learner.method.named_parameters())
        for entry, saved in self._under("optimizer/").items():
            name, _, key = entry.rpartition("/")
            parameter = parameters[name]
            # Fused optimizers walk memory in order, so a moment must be laid out as its parameter is.
            value = saved.to(parameter.device) if key == "step" else torch.empty_like(parameter).copy_(saved)
            learner.optimizer.state[parameter][key] = value
        if learner.scaler and self.state["scaler"]:
            learner.scaler.load_state_dict(self.state["scaler"])

    def _under(self, prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}


def _own_buffers(learner: Learner) -> dict[str, Tensor]:
    """The buffers in which this rank differs from the first, such as BatchNorm's statistics."""
    own = {}
    for name, buffer in learner.method.state_dict(keep_vars=True).items():
        if not isinstance(buffer, torch.nn.Parameter):
            first = buffer.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(first, 0)
            if not torch.equal(first, buffer):
                own[name] = cpu_copy(buffer)
    return own


def _checksum(state: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(state.encode())
    for name in sorted(tensors):
        total = zlib.crc32(name.encode(), total)
        total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


FORMAT = TensorFormat(1, "tilefuse_format", "state", "crc32", _checksum)
