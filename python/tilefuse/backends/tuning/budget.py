"""How much GPU memory a call may spend on its matrix of scores."""

import os

_DEFAULT_MIB = 256  # 4096 rows of CLIP's derivatives at a batch of 32,768, which keeps cuBLAS at its rate


def _from_environment() -> int:
    mebibytes = os.environ.get("TILEFUSE_BUDGET_MIB") or str(_DEFAULT_MIB)
    if not mebibytes.isdecimal():
        raise ValueError(f"TILEFUSE_BUDGET_MIB must be a whole number; got {mebibytes!r}")
    return int(mebibytes) << 20


_budget = _from_environment()


def memory_budget() -> int:
    """The bytes that `set_memory_budget` or TILEFUSE_BUDGET_MIB set. The default is 256 MiB."""
    return _budget


def set_memory_budget(nbytes: int) -> None:
    """Limits the memory that one call on a GPU spends on scores or Jacobians, for the whole process.

    A matrix that fits may be kept for the backward pass. A larger one is worked on a slab of rows at a time,
    so the rest of a call's memory is linear in its inputs. However small the budget, a slab has some rows:
    128 for a softmax.

    Example:
        >>> before = tilefuse.memory_budget()
        >>> tilefuse.set_memory_budget(2**30)
        >>> tilefuse.set_memory_budget(before)
    """
    global _budget
    if isinstance(nbytes, bool) or not isinstance(nbytes, int):
        raise TypeError(f"nbytes must be an integer; got {nbytes!r}")
    if nbytes < 0:
        raise ValueError(f"nbytes must be at least 0; got {nbytes}")
    _budget = nbytes
