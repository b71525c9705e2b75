"""FSDP2: each rank keeps a shard of every parameter, gradient and optimizer moment, the teacher's included.

It calls torch's `fully_shard` on Accelerate's process group, since Accelerate's own FSDP2 path skips CPUs.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from tilefuse.methods.base import Batch, Method
from tilefuse.training.blocks import repeated_blocks
from tilefuse.training.recipe import Recipe
from tilefuse.training.step import TrainStep

_LOGGING_HOOKS = ("metrics", "warning")  # like `forward`, they may read the parameters outside the blocks


def check_shardable(method: Method, recipe: Recipe, precision: str) -> None:
    if recipe.optimizer == "lars":
        raise ValueError("fsdp cannot use lars, which takes whole tensors' norms: choose adamw or sgd")
    if precision == "fp16":
        raise ValueError("fsdp cannot train in fp16: set precision to bf16 or fp32")
    for name, parameter in method.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(f"fsdp cannot shard {name}, which is a scalar: give it the shape (1,)")


def shard(method: Method, device: torch.device) -> None:
    """Shards rank 0's parameters, in place. They reach the device a block at a time.

    A block is whole only while it runs. All other parameters, such as the heads', are whole from the start
    of the method's forward pass to the end of its backward pass.
    """
    mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), device.type)
    for module in [*repeated_blocks(method), method]:
        for parameter in module.parameters():
            if not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(device).contiguous()  # FSDP2 refuses channels_last
                dist.broadcast(parameter.data, 0)
        fully_shard(module, mesh=mesh)
    for name in _LOGGING_HOOKS:
        register_fsdp_forward_method(method, name)


def unshard(method: Method) -> None:
    """Undoes `shard`. FSDP2 has no call for that, and its modules can be neither copied nor pickled."""
    if not isinstance(method, FSDPModule):
        return
    for name in _LOGGING_HOOKS:
        delattr(method, name)
    for module in method.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
            module.unshard()  # refills the tensors that `forward` saw, which the method may have kept
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.clone()  # without FSDP2's padding
        _remove_fsdp(module)


def _remove_fsdp(module: nn.Module) -> None:
    """Removes the attributes, the hooks and the base class that `fully_shard` added."""
    for name, value in list(vars(module).items()):
        if name.startswith("_") and ("fsdp" in name or "composable" in name):
            delattr(module, name)
        elif name.endswith("_hooks") and isinstance(value, dict):
            for key, hook in list(value.items()):
                if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                    del value[key]
    if isinstance(module, FSDPModule):
        module.__class__ = type(module).__bases__[-1]


class ShardedTrainStep(TrainStep):
    """The step of a method that `shard` has sharded.

    The replica has no `no_sync`: that would keep whole gradients, so each micro-batch reduces its own.
    """

    method: Any
    _checked_sizes = False
    _fatal_error: Exception | None = None

    def begin(self, step: int, progress: float) -> None:
        self.method.reshard()  # a call with no backward pass leaves the outer parameters whole
        super().begin(step, progress)

    def backward(self, batch: Batch, generator: torch.Generator) -> Tensor:
        if not self._checked_sizes:
            # Each pass through a block is a collective, so the ranks must split their batches alike.
            sizes: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(sizes, len(batch[0]))
            if len(set(sizes)) > 1:
                raise ValueError(f"fsdp needs a batch_size that {len(sizes)} ranks divide; got {sum(sizes)}")
            self._checked_sizes = True
        return super().backward(batch, generator)

    @torch.no_grad()
    def clip(self) -> Tensor:
        shards = [x.grad.to_local() for x in self.parameters if isinstance(x.grad, DTensor)]
        square = nn.utils.get_total_norm(shards).square()
        dist.all_reduce(square)
        norm = square.sqrt()
        if self.recipe.max_gradient_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.recipe.max_gradient_norm, norm)
        return norm

    def update(self) -> None:
        self.method.reshard()  # or the teacher's update would go to a copy
        super().update()

    def _forward_backward(self, replica: Callable[..., Tensor], views: Batch) -> Tensor:
        """A failed pass leaves some parameters whole. It is undone, since a failed compilation is retried."""
        if self._fatal_error is not None:
            raise self._fatal_error
        try:
            return super()._forward_backward(replica, views)
        except Exception as error:
            if hasattr(self.method, "reset_iter_state"):  # older releases of torch lack it
                self.method.zero_grad()  # the whole parameters' gradients
                self.method.reset_iter_state()
            else:
                self._fatal_error = error
            raise
