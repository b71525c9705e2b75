"""A benchmark case: one op at one size, with its inputs, its peers and its target."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from tilefuse.opinfo.core.peers import Peer
from tilefuse.ops.random_masking import random_masking

Suite = Literal["cpu", "cuda", "quick"]  # the quick suite runs on either device

DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
MIB = 2**20


@dataclass(frozen=True)
class Target:
    """What a case should reach. Every bound that is given must hold."""

    ratio: float | None = None  # minimum speed-up over the fastest peer
    ceiling_share: float | None = None  # minimum fraction of the device's peak flops or bandwidth
    peak_bytes: int | None = None  # maximum memory beyond the inputs
    scratch_bytes: int | None = None  # maximum memory beyond the inputs, outputs and gradients
    memory_share: float | None = None  # maximum of our peak memory / the smallest peer's
    eager_ratio: float | None = None  # minimum speed-up over the formula in eager PyTorch


class RandomInputs:
    """Seeded inputs on one device, by default in that device's benchmark dtype.

    The meta device stands in for a GPU, and gives shapes only.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        meta = device.type == "meta"
        self.device, self.dtype = device, dtype or DTYPES["cuda" if meta else device.type]
        self.generator = None if meta else torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0, grad: bool = False) -> Tensor:
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        return values.normal_(std=scale, generator=self.generator).requires_grad_(grad)

    def masking(self, batch: int, side: int) -> tuple[Tensor, Tensor]:
        """`keep` and `mask` for a square grid of patches, 75% of them masked."""
        return random_masking(batch, (side, side), 0.75, generator=self.generator, device=self.device)


@dataclass(frozen=True)
class Case:
    """One op at one size.

    `ours` and every peer take what `arguments` returns. A step is their forward pass, and the backward pass
    to those arguments that require a gradient, if any do. A case that is `in_place` returns nothing, and
    changes the list that is its first argument.

    Give the work of our algorithm: `flops` if it is compute-bound, or else `traffic`, the number of elements
    that it must read and write.
    """

    op: str
    name: str
    suite: Suite
    arguments: Callable[[RandomInputs], tuple[Any, ...]]
    ours: Callable[..., Any]
    peers: Sequence[Peer]
    flops: int = 0
    traffic: int = 0
    target: Target | None = None
    dtype: torch.dtype | None = None  # overrides the device's benchmark dtype
    in_place: bool = False
    tf32: bool = False  # float32 matrices are multiplied in TF32

    def __str__(self) -> str:
        return f"{self.op} {self.name}"

    def in_float32(self) -> "Case":
        return replace(self, name=f"{self.name} float32", dtype=torch.float32)

    def in_tf32(self) -> "Case":
        return replace(self, name=f"{self.name} TF32", dtype=torch.float32, tf32=True)

    @contextlib.contextmanager
    def precision(self) -> Iterator[None]:
        """Turns TF32 on or off for the block. Run our steps and every peer's inside it."""
        libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
        previous, level = [x.fp32_precision for x in libraries], "highest"
        with contextlib.suppress(RuntimeError):  # raised if the program has set `fp32_precision` itself
            level = torch.get_float32_matmul_precision()
        # This sets `fp32_precision` and the older `allow_tf32` together. PyTorch raises if they differ.
        torch.set_float32_matmul_precision("high" if self.tf32 else "highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(level)
            for library, setting in zip(libraries, previous, strict=True):
                library.fp32_precision = setting
