"""min and max of sizes, such that a traced graph does not depend on which is the greater.

Dynamo makes the built-in ones symbolic itself, and in torch 2.10 cannot trace torch's on two plain numbers.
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
