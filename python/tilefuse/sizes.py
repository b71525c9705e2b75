"""min and max of sizes. The built-in ones would make torch.compile specialise on which is the greater."""

from typing import cast

import torch


def smaller(first: int, second: int) -> int:
    return cast(int, torch.sym_min(first, second))


def larger(first: int, second: int) -> int:
    return cast(int, torch.sym_max(first, second))
