"""Snapshots of what a forward pass changes, so that it can be run again."""

from collections.abc import Iterable

import torch
from torch import nn


class RandomSnapshot:
    """A snapshot of the default generators of the CPU and of these devices. A `with` block restores it."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.cpu_state = torch.get_rng_state()
        accelerators = [x for x in devices if x.type not in ("cpu", "meta")]
        self.states = {x: torch.get_device_module(x).get_rng_state(x) for x in accelerators}

    def restore(self) -> None:
        torch.set_rng_state(self.cpu_state)
        for device, state in self.states.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()


class BufferSnapshot:
    """A snapshot of these modules' buffers. `restore` undoes in-place changes and replacements."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.saved = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if not any(
                step == 0 and size > 1 for step, size in zip(buffer.stride(), buffer.shape, strict=True)
            )
        ]  # an expanded buffer cannot be written to

    def restore(self) -> None:
        for module, name, buffer, value in self.saved:
            buffer.data.copy_(value)
            setattr(module, name, buffer)
