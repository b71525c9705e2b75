"""Applies a run's options for speed and memory to its `TrainStep`."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

from tilefuse.training.blocks import repeated_blocks, with_activation_checkpointing, wrapped_blocks
from tilefuse.training.compilation import compiled, is_worth_compiling
from tilefuse.training.cuda_graphs import GraphedForwardBackward
from tilefuse.training.distributed import DistributedContext
from tilefuse.training.options import RuntimeOptions
from tilefuse.training.state import TrainerState
from tilefuse.training.step import TrainStep


@contextlib.contextmanager
def options_applied(
    train_step: TrainStep,
    options: RuntimeOptions,
    state: TrainerState,
    batch_size: int,
    distributed: DistributedContext,
    say: Callable[[str], None],
) -> Iterator[None]:
    """`batch_size` is over all ranks. Afterwards the method's blocks are plain modules again."""
    method, device = train_step.method, distributed.device
    # From the largest local batch, so that every rank makes the same collective calls.
    count = math.ceil(batch_size / distributed.world_size / (options.micro_batch or math.inf))
    if options.micro_batch and count > 1:
        count = min(count, batch_size // distributed.world_size)
        if not method.use_micro_batches(options.micro_batch, count):
            train_step.micro_batches = count

    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(_cudnn_autotuning())
        if options.cuda_graphs:
            if obstacle := _graph_obstacle(train_step, options, distributed):
                say(f"Not using CUDA graphs: {obstacle}.")
            else:
                train_step.forward_backward = GraphedForwardBackward(method, train_step.forward_backward, say)
        if is_worth_compiling(device, state) if options.compile is None else options.compile:
            stack.enter_context(compiled(train_step, say))
        if options.activation_checkpointing:
            if not (blocks := repeated_blocks(method)):
                name = type(method).__name__
                raise ValueError(
                    f"activation checkpointing needs transformer or convnet blocks; {name} has none"
                )
            stack.enter_context(wrapped_blocks(blocks, with_activation_checkpointing))
        yield


def _graph_obstacle(train_step: TrainStep, options: RuntimeOptions, distributed: DistributedContext) -> str:
    if distributed.device.type != "cuda":
        return "they need a CUDA GPU"
    if distributed.world_size > 1:
        return "a step on several ranks is not captured"
    if train_step.micro_batches > 1 or options.activation_checkpointing:
        return "a step with micro-batches or activation checkpointing is not captured"
    if train_step.method.graph_key() is None:
        return f"{type(train_step.method).__name__}'s step is not fixed (see Method.graph_key)"
    return ""


@contextlib.contextmanager
def _cudnn_autotuning() -> Iterator[None]:
    """cuDNN times its algorithms for each new shape, unless the user has asked for determinism."""
    cudnn, before = torch.backends.cudnn, torch.backends.cudnn.benchmark
    cudnn.benchmark = before or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = before
