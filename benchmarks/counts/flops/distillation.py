"""The head losses' kernels multiply only where they compute the student's logits from its `weight`."""

import math
from typing import Any


def _padded(count: int, block: int) -> int:
    return math.ceil(count / block) * block


def _logits(rows: int, weight: Any, BLOCK_N: int, BLOCK_K: int, **_: Any) -> int:
    if weight is None:
        return 0
    return 2 * rows * _padded(weight.rows, BLOCK_N) * _padded(weight.columns, BLOCK_K)


def _statistics(student: Any, views: int, BLOCK_M: int, **rest: Any) -> int:
    return _logits(_padded(views * student.rows, BLOCK_M), **rest)


def _loss(student: Any, views: int, BLOCK_M: int, **rest: Any) -> int:
    return _logits(views * _padded(student.rows, BLOCK_M), **rest)


FLOPS = {"head_slab._statistics_kernel": _statistics, "head_slab._loss_kernel": _loss}
