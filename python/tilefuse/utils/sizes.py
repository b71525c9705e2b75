"""min and max of sizes that may be symbolic, without a guard on which is the greater.

Dynamo makes the builtins symbolic itself, and in torch 2.10 cannot trace `sym_min` or `sym_max` of two ints.
"""

from typing import cast

import torch


def smaller(first: int, second: int) -> int:
    if torch.compiler.is_dynamo_compiling() or type(first) is type(second) is int:
        return min(first, second)
    return cast(int, torch.sym_min(first, second))


def larger(first: int, second: int) -> int:
    if torch.compiler.is_dynamo_compiling() or type(first) is type(second) is int:
        return max(first, second)
    return cast(int, torch.sym_max(first, second))
