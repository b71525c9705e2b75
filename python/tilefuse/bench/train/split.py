"""Splits steps of the Trainer into their parts, with hooks on the method.

- data: from the end of one step to the views of the next. It is the wait for a batch, not the workers' time.
- views: `Method.views`.
- loss: from the output of the head's last layer, until the gradient of that output is ready. So it has the
  loss's forward and backward passes, and DINO's products with the prototypes.
- encoder: the rest of both passes, with the teacher, the heads and MAE's decoder.
- update: the gradients' norm, the optimizer and the teacher's moving average.
"""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor

import tilefuse

PARTS = ("data", "views", "encoder", "loss", "update")
_LAST_LAYERS = {"simclr": "head", "dino": "head", "mae": "to_pixels"}


class Timeline:
    """The times at which parts begin. On a GPU they are events in its stream, so the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.marks: list[tuple[str, Any]] = []

    def begin(self, part: str) -> None:
        if self.device.type == "cpu":
            self.marks.append((part, time.perf_counter()))
        else:
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            self.marks.append((part, event))

    def medians(self) -> dict[str, float]:
        """Each part's seconds in a step. The median leaves out the steps that write the log."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        steps: list[dict[str, float]] = []
        for (part, start), (_, end) in itertools.pairwise(self.marks):
            if part == "data":
                steps.append(dict.fromkeys(PARTS, 0.0))
            steps[-1][part] += end - start if self.device.type == "cpu" else start.elapsed_time(end) / 1000
        return {part: statistics.median(step[part] for step in steps) for part in PARTS}


def split_steps(
    method: Any, name: str, device: torch.device, steps: int, *, reference: bool = False
) -> Generator[None, None, dict[str, float]]:
    """Yields while each step is taken. With `reference`, both passes use the ops' plain PyTorch formulas."""
    timeline = Timeline(device)

    def between(function: Callable[..., Any], part: str, next_part: str) -> Callable[..., Any]:
        def marked(*arguments: Any, **options: Any) -> Any:
            timeline.begin(part)
            result = function(*arguments, **options)
            timeline.begin(next_part)
            return result

        return marked

    def after_last_layer(_module: Any, _inputs: Any, output: Tensor) -> None:
        timeline.begin("loss")
        output.register_hook(lambda _: timeline.begin("encoder"))

    backward = tilefuse.backend("reference")(method.backward) if reference else method.backward
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(method.get_submodule(_LAST_LAYERS[name]).register_forward_hook(after_last_layer))
        method.views = between(method.views, "views", "encoder")
        method.backward = between(backward, "encoder", "update")
        hooks.callback(delattr, method, "views")
        hooks.callback(delattr, method, "backward")
        for _ in range(steps):
            timeline.begin("data")
            yield
        timeline.begin("data")
    return timeline.medians()
