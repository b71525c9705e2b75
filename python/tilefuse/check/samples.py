"""The sample calls of all ops, collected from `tilefuse.opinfo`."""

from collections.abc import Callable
from typing import Any

import torch

from tilefuse.opinfo import op_infos
from tilefuse.opinfo.core import Call

# Unlike the benchmark, the check lists the token ops before masked_mse.
_FIRST = "nt_xent", "info_nce", "affinity_readout", "gather_tokens", "embed_visible", "scatter_tokens"

# "OP" or "OP-variant" -> a function of the sizes, such as `batch`, that builds the call.
SAMPLES: dict[str, Callable[..., Call]] = {
    name: build for info in op_infos(first=_FIRST) for name, build in info.samples.items()
}


def sample(name: str, **sizes: Any) -> Call:
    """Builds `SAMPLES[name]` from a fixed seed, and leaves the global random state unchanged.

    Args:
        name: a key of `SAMPLES`.
        **sizes: passed to its function. Every sample takes `batch`.

    Example:
        >>> from tilefuse.check import sample
        >>> call = sample("info_nce-queue", batch=4)
        >>> call.op, call.arguments["query"].shape
        ('info_nce', torch.Size([4, 19]))
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return SAMPLES[name](**sizes)
