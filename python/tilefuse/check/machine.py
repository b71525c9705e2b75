"""The back ends and instruction sets that this machine can check."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tilefuse import backends


@dataclass(frozen=True)
class Target:
    """A back end on a device. The native one is a target once for each instruction set."""

    backend: str
    device: str
    instruction_set: str | None = None

    def __str__(self) -> str:
        return f"{self.backend}-{self.instruction_set}" if self.instruction_set else self.backend

    def has(self, op: str) -> bool:
        return self.backend != "cuda" or op == "dual_stream"

    @contextlib.contextmanager
    def forced(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(backends.backend(self.backend))
            if self.instruction_set:
                from tilefuse.backends.native import runtime

                stack.enter_context(runtime.use_instruction_set(self.instruction_set))
            yield


def targets() -> list[Target]:
    """Every target on this machine; if a back end is forced, its targets alone, even if they cannot run."""
    gpu, forced = torch.cuda.is_available(), backends.forced()
    if forced not in (None, "native"):
        return [Target(str(forced), "cuda" if gpu else "cpu")]
    try:
        from tilefuse.backends.native import runtime

        found = [Target("native", "cpu", name) for name in runtime.instruction_sets()]
    except ImportError:
        found = [Target("native", "cpu")]  # a broken build must fail its checks, not lose them
    if gpu and forced is None:
        found += [
            Target(name, "cuda") for name in ("triton", "cuda") if not backends.unavailable(name, "cuda")
        ]
    return found
