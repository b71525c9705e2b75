"""The one list of benchmark cases. To add an op, give it a file here with its peers and its `CASES`."""

import importlib
from collections.abc import Sequence
from dataclasses import replace

from tilefuse.bench.case import Case, Target

# Those that the demo times.
DEMO_OPS = (
    "nt_xent",
    "info_nce",
    "affinity_readout",
    "masked_mse",
    "gather_tokens",
    "embed_visible",
    "scatter_tokens",
    "poly",
    "dual_stream",
)
OPS = (
    *DEMO_OPS,
    "clip_loss",
    "dino_loss",
    "dino_head_loss",
    "ibot_loss",
    "ibot_head_loss",
    "koleo",
    "sinkhorn",
    "ema_update_",
    "knn",
    "propagate_labels",
    "render_views",
)


def _with_gpu_target(case: Case) -> Case:
    """On a GPU, every case that has a peer should be at least as fast as the fastest."""
    if case.suite != "cuda" or not case.peers:
        return case
    target = case.target or Target()
    return replace(case, target=replace(target, ratio=target.ratio or 1))


CASES: list[Case] = [
    _with_gpu_target(case)
    for op in OPS
    for case in importlib.import_module(f"{__name__}.{op.rstrip('_')}").CASES
]


def select_cases(device_type: str = "cpu", *, only: Sequence[str] = (), quick: bool = False) -> list[Case]:
    """The cases for "cpu" or "cuda", or if `quick` one small case of each op.

    `only` narrows them to ops, as in "nt_xent", or to an op's cases by part of their name, as in
    "nt_xent:B=256". An entry that matches nothing raises ValueError.
    """
    suite = [case for case in CASES if case.suite == ("quick" if quick else device_type)]
    chosen = []
    for pattern in only:
        op, _, part = pattern.partition(":")
        if op not in OPS:
            raise ValueError(f"there is no benchmark of {op!r}; the ops are {', '.join(OPS)}")
        of_op = [case for case in suite if case.op == op]
        matches = [case for case in of_op if part in case.name]
        if not matches:
            raise ValueError(f"no case of {op} has {part!r} in its name: {'; '.join(x.name for x in of_op)}")
        chosen += matches
    return [case for case in suite if case in chosen or not only]
