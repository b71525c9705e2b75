"""The benchmark cases of all ops, collected from `tilefuse.opinfo`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tilefuse.opinfo import clip_loss, nt_xent, op_infos
from tilefuse.opinfo.core import Case, Target

OPS = tuple(info.name for info in op_infos())
# The ops that `tilefuse demo` times.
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


def _with_gpu_target(case: Case) -> Case:
    """On a GPU, every case that has peers should be at least as fast as the fastest."""
    if case.suite != "cuda" or not case.peers:
        return case
    target = case.target or Target()
    return replace(case, target=replace(target, ratio=target.ratio or 1))


CASES: list[Case] = [_with_gpu_target(case) for info in op_infos() for case in info.benchmarks]


def select_cases(device_type: str = "cpu", *, only: Sequence[str] = (), quick: bool = False) -> list[Case]:
    """Lists the benchmark's cases.

    Args:
        device_type: "cpu" or "cuda".
        only: ops, as in "nt_xent", or an op and part of a case's name, as in "nt_xent:B=256".
            Empty means all.
        quick: selects one small case of each op instead, the same on either device.

    Raises:
        ValueError: an entry of `only` matches nothing.

    Example:
        >>> from tilefuse.bench import select_cases
        >>> [str(case) for case in select_cases(only=["nt_xent:B=256", "poly"])]
        ['nt_xent B=256 D=128', 'poly B=4096 H=1024']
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


def tuning_grid() -> list[Case]:
    """GPU cases of the two most common losses over a grid of sizes, in bfloat16, TF32 and float32.

    A tuned choice applies to sizes within a factor of 2, so this covers 128 to 32,768 rows of 64 to 1,536.
    """
    cases = []
    for op, batch, width in itertools.product(
        (nt_xent, clip_loss), (256, 1024, 4096, 16384), (128, 256, 768)
    ):
        case = op.case("cuda", batch, width=width)
        cases += [case, case.in_tf32(), case.in_float32()]
    return cases
