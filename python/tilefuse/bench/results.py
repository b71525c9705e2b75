"""What was measured for a case, and what follows from it."""

import math
from dataclasses import InitVar, dataclass, field

from tilefuse.bench.allocator import DEFAULT
from tilefuse.bench.case import Target
from tilefuse.bench.peers import EAGER

OURS = "tilefuse"


@dataclass(frozen=True)
class Measurement:
    """One contender's step. If it has no `seconds`, `absence` says why."""

    name: str
    in_ratio: InitVar[bool] = True  # accepted and ignored: every peer counts
    seconds: float | None = None  # the median of the rounds of a Python loop
    spread: float | None = None  # their interquartile range, as a share of the median
    rounds: int = 0
    peak_bytes: int | None = None  # beyond the inputs
    absence: str | None = None
    disagrees: bool = False
    kernel_seconds: float | None = None  # on a GPU, without the host's time
    kernel_timer: str | None = None  # "CUDA graph" or "profiler"


@dataclass(frozen=True)
class Result:
    op: str
    case: str
    device: str
    dtype: str
    ours: Measurement
    peers: list[Measurement] = field(default_factory=list)
    target: Target | None = None
    output_bytes: int = 0  # the outputs and gradients: the part of any peak that no kernel can avoid
    work: int = 0  # what our algorithm needs, in `work_unit`
    work_unit: str = "FLOP"  # or "B"
    ceiling: float | None = None  # the most work that the device can do in a second
    tf32: bool = False
    allocator: str = DEFAULT  # how the peers' CPU tensors got their pages while they were timed

    @property
    def title(self) -> str:
        return f"{self.op} {self.case}"

    @property
    def precision(self) -> str:
        return "TF32" if self.tf32 else self.dtype

    @property
    def contenders(self) -> list[Measurement]:
        return [self.ours, *self.peers]

    @property
    def seconds(self) -> float:
        """Our time, or NaN if our step failed."""
        return self.ours.seconds or math.nan

    @property
    def peer_seconds(self) -> dict[str, float]:
        return {peer.name: peer.seconds for peer in self.peers if peer.seconds}

    @property
    def ratios(self) -> dict[str, float]:
        """How many times as long as ours each peer's step takes."""
        return {name: seconds / self.seconds for name, seconds in self.peer_seconds.items()}

    @property
    def fastest_peer(self) -> Measurement | None:
        timed = [peer for peer in self.peers if peer.seconds]
        return min(timed, key=lambda peer: self.peer_seconds[peer.name], default=None)

    @property
    def ratio(self) -> float | None:
        return self.ratios[self.fastest_peer.name] if self.fastest_peer else None

    @property
    def kernel_ratios(self) -> dict[str, float]:
        """As `ratios`, for the kernels' own times."""
        ours = self.ours.kernel_seconds
        return {peer.name: peer.kernel_seconds / ours for peer in self.peers if ours and peer.kernel_seconds}

    @property
    def kernel_ratio(self) -> float | None:
        """To the peer with the fastest kernels, which need not be `fastest_peer`."""
        return min(self.kernel_ratios.values(), default=None)

    @property
    def leanest_peer_bytes(self) -> int | None:
        return min((peer.peak_bytes for peer in self.peers if peer.peak_bytes is not None), default=None)

    @property
    def memory_share(self) -> float | None:
        """Our peak over the leanest peer's."""
        ours, leanest = self.ours.peak_bytes, self.leanest_peer_bytes
        return ours / leanest if ours is not None and leanest else None

    @property
    def absent_peers(self) -> list[str]:
        """Those that the ratio should have counted, but that have no time."""
        return [peer.name for peer in self.peers if peer.absence]

    @property
    def ceiling_share(self) -> float | None:
        return self.work / self.seconds / self.ceiling if self.ceiling and self.ours.seconds else None

    @property
    def scratch_bytes(self) -> int | None:
        """Our peak beyond the inputs, the outputs and the gradients."""
        return None if self.ours.peak_bytes is None else max(self.ours.peak_bytes - self.output_bytes, 0)

    @property
    def met(self) -> bool | None:
        """Whether the target holds. None without one, or if a figure that it bounds was not measured."""
        if self.target is None:
            return None
        if self.ours.absence:
            return False
        held = []
        if self.target.ratio is not None:
            held.append(_ordered(self.target.ratio, self.ratio))
        if self.target.eager_ratio is not None:
            held.append(_ordered(self.target.eager_ratio, self.ratios.get(EAGER)))
        if self.target.ceiling_share is not None:
            held.append(_ordered(self.target.ceiling_share, self.ceiling_share))
        if self.target.peak_bytes is not None:
            held.append(_ordered(self.ours.peak_bytes, self.target.peak_bytes))
        if self.target.scratch_bytes is not None:
            held.append(_ordered(self.scratch_bytes, self.target.scratch_bytes))
        if self.target.memory_share is not None:
            held.append(_ordered(self.memory_share, self.target.memory_share))
        return False if False in held else None if None in held else True

    @property
    def faulty(self) -> bool:
        """Our step failed, or its numbers are not a peer's."""
        return self.ours.absence is not None or any(peer.disagrees for peer in self.peers)


def _ordered(low: float | None, high: float | None) -> bool | None:
    return None if low is None or high is None else low <= high
