"""Replays a step's forward and backward passes as one CUDA graph. The views and the update stay eager."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from tilefuse.methods.base import Batch, Method
from tilefuse.training.step import ForwardBackward
from tilefuse.utils.printing import first_line

WARM_UP_STEPS = 3  # eager steps before a capture, in which kernels are compiled and autotuned


class _Captured(NamedTuple):
    """A graph, and the tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    views: list[Tensor]
    loss: Tensor
    gradients: list[tuple[Tensor, Tensor | None]]  # (parameter, its gradient)


class GraphedForwardBackward:
    """Captures when the shapes and `Method.graph_key` have been equal for some steps, until they change."""

    def __init__(self, method: Method, eager: ForwardBackward, say: Callable[[str], None]) -> None:
        self.method, self.eager, self.say = method, eager, say
        self.parameters = list(method.parameters())
        self.stream = torch.cuda.Stream()
        self.key: Hashable = None
        self.repeats = 0
        self.captured: _Captured | None = None
        self.failed = False

    def __call__(self, replica: Callable[..., Tensor], views: Batch) -> Tensor:
        if self.failed:
            return self.eager(replica, views)
        method_key = self.method.graph_key()
        trained = sum(x.requires_grad for x in self.parameters)  # fewer while the encoder is frozen
        key = method_key, trained, tuple((x.shape, x.dtype) for x in views)
        if key != self.key or method_key is None:
            self.key, self.repeats, self.captured = key, 0, None
        self.repeats += 1
        if self.repeats <= WARM_UP_STEPS:
            return self._warm_up(replica, views)
        if self.captured is None:
            try:
                self.captured = self._capture(replica, views)
            except RuntimeError as error:  # a capture runs no kernel, so only the gradients need a reset
                self.failed = True
                self.method.zero_grad()
                self.say(f"The CUDA graph failed, so the run goes on without it: {first_line(error)}")
                return self.eager(replica, views)
        for static, view in zip(self.captured.views, views, strict=True):
            static.copy_(view)
        self.captured.graph.replay()
        for parameter, gradient in self.captured.gradients:
            parameter.grad = gradient
        return self.captured.loss.clone()

    def _warm_up(self, replica: Callable[..., Tensor], views: Batch) -> Tensor:
        """On the capture's stream, since cuBLAS allocates a workspace for each stream."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = self.eager(replica, views)
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss

    def _capture(self, replica: Callable[..., Tensor], views: Batch) -> _Captured:
        graph, static = torch.cuda.CUDAGraph(), [x.clone() for x in views]
        # The outer block restores the current stream, which a failed capture does not.
        # "thread_local" lets the data thread go on pinning and copying.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
        ):
            loss = self.eager(replica, tuple(static))
        return _Captured(graph, static, loss, [(x, x.grad) for x in self.parameters])
