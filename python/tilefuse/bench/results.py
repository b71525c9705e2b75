"""A case's measurements, and the ratios derived from them."""

import math
from dataclasses import InitVar, dataclass, field

from tilefuse.bench.allocator import DEFAULT
from tilefuse.opinfo.core import Target
from tilefuse.opinfo.core.peers import EAGER

OURS = "tilefuse"


@dataclass(frozen=True)
class Measurement:
    """The time and memory of one step of one contender: tilefuse or a peer.

    Attributes:
        name: the contender's name.
        in_ratio: accepted and ignored. Every peer counts toward the ratio.
        seconds: the median over the rounds of a Python loop, or None if it was not timed.
        spread: the rounds' interquartile range, as a fraction of the median.
        rounds: how many rounds were timed.
        peak_bytes: the peak memory beyond the inputs.
        absence: why it was not timed.
        disagrees: whether its outputs or gradients differed from ours.
        kernel_seconds: on a GPU, the kernels' time without the host's.
        kernel_timer: what measured `kernel_seconds`: "CUDA graph" or "profiler".

    Example:
        >>> from tilefuse.bench import Measurement
        >>> skipped = Measurement("lightly", absence="lightly is not installed")
        >>> skipped.seconds is None
        True
    """

    name: str
    in_ratio: InitVar[bool] = True
    seconds: float | None = None
    spread: float | None = None
    rounds: int = 0
    peak_bytes: int | None = None
    absence: str | None = None
    disagrees: bool = False
    kernel_seconds: float | None = None
    kernel_timer: str | None = None


@dataclass(frozen=True)
class Result:
    """The measurements of one case.

    Attributes:
        op: the op's name.
        case: the case's name, which gives its sizes.
        device: where it ran, such as "cpu".
        dtype: of the inputs, such as "float32".
        ours: tilefuse's measurement.
        peers: the baselines' measurements.
        target: the speed or memory that the case should reach, if any.
        output_bytes: the size of the outputs and gradients, which no kernel can avoid allocating.
        work: the flops or bytes that our algorithm needs.
        work_unit: "FLOP" or "B".
        ceiling: the device's measured peak, in `work_unit` per second.
        tf32: whether float32 matrix products used TF32.
        allocator: the CPU allocator's settings during the timing.

    Example:
        >>> from tilefuse.bench import Measurement, Result
        >>> peers = [Measurement("eager", seconds=1.0), Measurement("torch.compile", seconds=0.5)]
        >>> result = Result("poly", "B=8", "cpu", "float32", Measurement("tilefuse", seconds=0.25), peers)
        >>> result.fastest_peer.name, result.ratio
        ('torch.compile', 2.0)
    """

    op: str
    case: str
    device: str
    dtype: str
    ours: Measurement
    peers: list[Measurement] = field(default_factory=list)
    target: Target | None = None
    output_bytes: int = 0
    work: int = 0
    work_unit: str = "FLOP"
    ceiling: float | None = None
    tf32: bool = False
    allocator: str = DEFAULT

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
        """Our speed-up over each peer: its time / our time."""
        return {name: seconds / self.seconds for name, seconds in self.peer_seconds.items()}

    @property
    def fastest_peer(self) -> Measurement | None:
        timed = [peer for peer in self.peers if peer.seconds]
        return min(timed, key=lambda peer: self.peer_seconds[peer.name], default=None)

    @property
    def ratio(self) -> float | None:
        """Our speed-up over the fastest peer."""
        return self.ratios[self.fastest_peer.name] if self.fastest_peer else None

    @property
    def kernel_ratios(self) -> dict[str, float]:
        """Like `ratios`, from `kernel_seconds`."""
        ours = self.ours.kernel_seconds
        return {peer.name: peer.kernel_seconds / ours for peer in self.peers if ours and peer.kernel_seconds}

    @property
    def kernel_ratio(self) -> float | None:
        """Our speed-up over the peer with the fastest kernels, which need not be `fastest_peer`."""
        return min(self.kernel_ratios.values(), default=None)

    @property
    def leanest_peer_bytes(self) -> int | None:
        return min((peer.peak_bytes for peer in self.peers if peer.peak_bytes is not None), default=None)

    @property
    def memory_share(self) -> float | None:
        """Our peak memory / the smallest peak memory of any peer."""
        ours, leanest = self.ours.peak_bytes, self.leanest_peer_bytes
        return ours / leanest if ours is not None and leanest else None

    @property
    def absent_peers(self) -> list[str]:
        """The names of the peers that were not timed."""
        return [peer.name for peer in self.peers if peer.absence]

    @property
    def ceiling_share(self) -> float | None:
        """The fraction of the device's peak flops or bandwidth that we reach."""
        return self.work / self.seconds / self.ceiling if self.ceiling and self.ours.seconds else None

    @property
    def scratch_bytes(self) -> int | None:
        """Our peak memory beyond the inputs, outputs and gradients."""
        return None if self.ours.peak_bytes is None else max(self.ours.peak_bytes - self.output_bytes, 0)

    @property
    def met(self) -> bool | None:
        """Whether the target holds. None if there is no target, or a figure that it needs is missing."""
        if self.target is None:
            return None
        if self.ours.absence:
            return False
        held = []
        if self.target.ratio is not None:
            held.append(_at_most(self.target.ratio, self.ratio))
        if self.target.eager_ratio is not None:
            held.append(_at_most(self.target.eager_ratio, self.ratios.get(EAGER)))
        if self.target.ceiling_share is not None:
            held.append(_at_most(self.target.ceiling_share, self.ceiling_share))
        if self.target.peak_bytes is not None:
            held.append(_at_most(self.ours.peak_bytes, self.target.peak_bytes))
        if self.target.scratch_bytes is not None:
            held.append(_at_most(self.scratch_bytes, self.target.scratch_bytes))
        if self.target.memory_share is not None:
            held.append(_at_most(self.memory_share, self.target.memory_share))
        return False if False in held else None if None in held else True

    @property
    def faulty(self) -> bool:
        """Whether our step failed, or its results differ from a peer's."""
        return self.ours.absence is not None or any(peer.disagrees for peer in self.peers)


def _at_most(low: float | None, high: float | None) -> bool | None:
    return None if low is None or high is None else low <= high
