"""torch.compile, block by block, so that blocks of one shape share a compilation."""

import contextlib
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from tilefuse.methods.base import Batch
from tilefuse.training.blocks import Forward, repeated_blocks, wrapped_blocks
from tilefuse.training.state import TrainerState
from tilefuse.training.step import TrainStep
from tilefuse.utils.printing import first_line
from tilefuse.utils.snapshots import BufferSnapshot, RandomSnapshot

# Shorter runs are not compiled by default. These are estimates: no GPU has been timed.
MIN_STEPS, MIN_SECONDS = 2000, 600
RECOMPILE_LIMIT = 64  # one class of block meets many shapes: stages, crop sizes, student and teacher


def is_worth_compiling(device: torch.device, state: TrainerState) -> bool:
    is_long = (state.max_steps or 0) >= MIN_STEPS or (state.max_seconds or 0) >= MIN_SECONDS
    return device.type == "cuda" and is_long


@contextlib.contextmanager
def compiled(train_step: TrainStep, say: Callable[[str], None]) -> Iterator[None]:
    """Compiles in the first step. If that fails, the step is taken again and the run stays eager."""
    method, forward_backward = train_step.method, train_step.forward_backward
    blocks, enabled = repeated_blocks(method), True
    if not blocks:
        say(f"Not compiling: {type(method).__name__} has no transformer or convnet blocks.")
        yield
        return

    def compile_block(block: nn.Module, forward: Forward) -> Forward:
        # Convolutions are faster with static shapes. Attention's shapes may become symbolic.
        has_convolution = any(isinstance(layer, nn.Conv2d) for layer in block.modules())
        fast = torch.compile(forward, dynamic=False if has_convolution else None)
        return lambda *args, **kwargs: (fast if enabled else forward)(*args, **kwargs)

    def first_step(replica: Callable[..., Tensor], views: Batch) -> Tensor:
        nonlocal enabled
        train_step.forward_backward = forward_backward
        buffers, random = BufferSnapshot(method.modules()), RandomSnapshot({x.device for x in views})
        started = time.monotonic()
        try:
            loss = forward_backward(replica, views)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers raise many types; an error of the method's own recurs below
            enabled, cause = False, first_line(error)
        else:
            say(f"Compiled {len(blocks)} blocks in {time.monotonic() - started:.0f} s, with the first step.")
            return loss
        buffers.restore()
        random.restore()
        method.zero_grad()
        loss = forward_backward(replica, views)
        say(f"Compiling failed, so the run goes on without it: {cause}")
        return loss

    train_step.forward_backward = first_step
    config = torch.compiler.config
    limit = {"recompile_limit": RECOMPILE_LIMIT} if hasattr(config, "recompile_limit") else {}
    with wrapped_blocks(blocks, compile_block), config.patch(limit):  # type: ignore[attr-defined]
        yield
