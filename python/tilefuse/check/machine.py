"""The back ends and instruction sets that this machine can check."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from tilefuse import backends
from tilefuse.opinfo.core.registry import info_of


@dataclass(frozen=True)
class Target:
    """A back end on a device. The native back end has one target per instruction set.

    Example:
        >>> from tilefuse.check import Target
        >>> str(Target("native", "cpu", "avx2"))
        'native-avx2'
        >>> Target("cuda", "cuda").has("poly")
        False
    """

    backend: str
    device: str
    instruction_set: str | None = None

    def __str__(self) -> str:
        return f"{self.backend}-{self.instruction_set}" if self.instruction_set else self.backend

    def has(self, op: str) -> bool:
        """Whether this back end implements the op. The CUDA C++ back end has only some."""
        info = info_of(op)
        return self.backend != "cuda" or (info is not None and info.has_cuda_kernel)

    @contextlib.contextmanager
    def forced(self) -> Iterator[None]:
        """Runs the ops on this back end and instruction set inside the block."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(backends.backend(self.backend))
            if self.instruction_set:
                from tilefuse.backends.native import runtime

                stack.enter_context(runtime.use_instruction_set(self.instruction_set))
            yield


def targets() -> list[Target]:
    """Every target on this machine. If a back end is forced, only its targets, even if they cannot run.

    Example:
        >>> import tilefuse
        >>> from tilefuse.check import targets
        >>> with tilefuse.backend("reference"):
        ...     [str(target) for target in targets()]
        ['reference']
    """
    gpu, forced = torch.cuda.is_available(), backends.forced()
    if forced not in (None, "native"):
        return [Target(str(forced), "cuda" if gpu else "cpu")]
    try:
        from tilefuse.backends.native import runtime

        found = [Target("native", "cpu", name) for name in runtime.instruction_sets()]
    except ImportError:
        found = [Target("native", "cpu")]  # a broken build must fail its checks, not skip them
    if gpu and forced is None:
        found += [
            Target(name, "cuda") for name in ("triton", "cuda") if not backends.unavailable(name, "cuda")
        ]
    return found
