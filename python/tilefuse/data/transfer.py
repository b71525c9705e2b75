"""Joins a batch and copies it to its device: to a GPU, from pinned memory on a side stream."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilefuse.data.images import log


class Copy(NamedTuple):
    """A batch that may still be on its way to a GPU."""

    pixels: Tensor
    sizes: Tensor
    done: torch.cuda.Event | None = None

    def wait(self) -> tuple[Tensor, Tensor]:
        """The pixels and the sizes. The caller's stream waits for them, and the host does not."""
        if self.done is not None:
            stream = torch.cuda.current_stream(self.pixels.device)
            stream.wait_event(self.done)
            # Otherwise the side stream could reuse their memory while the step still reads it.
            self.pixels.record_stream(stream)
            self.sizes.record_stream(stream)
        return self.pixels, self.sizes


class Transfer:
    """Starts copies to a device, from any thread. None is the CPU."""

    def __init__(self, device: torch.device | None) -> None:
        self.device = device or torch.device("cpu")
        self._stream: torch.cuda.Stream | None = None
        if self.device.type == "cuda":
            try:
                # Streams of high priority have their own pool, so this is never one that a graph captures.
                self._stream = torch.cuda.Stream(self.device, priority=-1)
                trial = torch.zeros(1, device="cpu")
                self.start([trial], trial).wait()
            except RuntimeError as error:
                self._stream = None
                reason = str(error).partition("\n")[0]
                log.warning("copying batches without pinned memory or a side stream: %s", reason)

    def start(self, chunks: list[Tensor], sizes: Tensor) -> Copy:
        """`chunks` are the pixels in parts (n, C, H, W), and `sizes` is (B, 2)."""
        if self._stream is None:
            pixels = chunks[0] if len(chunks) == 1 else _concatenate(chunks, pin_memory=False)
            return Copy(pixels.to(self.device), sizes.to(self.device))
        device = self._stream.device
        with torch.cuda.device(device), torch.cuda.stream(self._stream):  # a new thread starts on GPU 0
            pixels = _concatenate(chunks, pin_memory=True).to(device, non_blocking=True)
            sizes = sizes.pin_memory().to(device, non_blocking=True)
            return Copy(pixels, sizes, self._stream.record_event())


def _concatenate(chunks: list[Tensor], *, pin_memory: bool) -> Tensor:
    shape = sum(map(len, chunks)), *chunks[0].shape[1:]
    joined = torch.empty(shape, dtype=chunks[0].dtype, device="cpu", pin_memory=pin_memory)
    # On a second thread, torch.cat would start a second pool of threads.
    np.concatenate([x.numpy() for x in chunks], out=joined.numpy())
    return joined
