"""How much GPU memory a call may spend on its matrix of scores."""

import os

_DEFAULT_MIB = 256  # 4096 rows of CLIP's score gradients at a batch of 32,768: enough to saturate cuBLAS


def _from_environment() -> int:
    mebibytes = os.environ.get("TILEFUSE_BUDGET_MIB") or str(_DEFAULT_MIB)
    if not mebibytes.isdecimal():
        raise ValueError(f"TILEFUSE_BUDGET_MIB must be a whole number; got {mebibytes!r}")
    return int(mebibytes) << 20


_budget = _from_environment()


def memory_budget() -> int:
    """The bytes that one call on a GPU may spend on scores or Jacobians.

    The default is 256 MiB. `set_memory_budget` and the environment variable TILEFUSE_BUDGET_MIB change it.

    Example:
        >>> import tilefuse
        >>> tilefuse.memory_budget() // 2**20
        256
    """
    return _budget


def set_memory_budget(nbytes: int) -> None:
    """Limits the memory that one call on a GPU spends on scores or Jacobians, for the whole process.

    A matrix that fits may be kept for the backward pass. A larger one is computed in slabs (blocks of
    rows), so the rest of a call's memory is linear in its inputs. A slab has a minimum size whatever the
    budget: 128 rows for a softmax.

    Args:
        nbytes: the budget in bytes, at least 0.

    Example:
        >>> import tilefuse
        >>> before = tilefuse.memory_budget()
        >>> tilefuse.set_memory_budget(2**30)
        >>> tilefuse.memory_budget()
        1073741824
        >>> tilefuse.set_memory_budget(before)
    """
    global _budget
    if isinstance(nbytes, bool) or not isinstance(nbytes, int):
        raise TypeError(f"nbytes must be an integer; got {nbytes!r}")
    if nbytes < 0:
        raise ValueError(f"nbytes must be at least 0; got {nbytes}")
    _budget = nbytes
