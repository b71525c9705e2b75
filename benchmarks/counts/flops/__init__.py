"""The flops of each Triton kernel's `tl.dot` calls, padding included, as a function of its launch.

Each module here has `FLOPS`, which maps "module._kernel" to a function of the grid and the kernel's
arguments, all by name. A kernel that is not listed multiplies no matrices. tests/support/flops.py checks both
against the products that Triton's interpreter really makes.
"""

import importlib
import pkgutil
from typing import Any

_FORMULAS = {
    name: formula
    for module in pkgutil.iter_modules(__path__)
    for name, formula in importlib.import_module(f"{__name__}.{module.name}").FLOPS.items()
}


def kernel_name(launch: Any) -> str:
    function = launch.kernel.fn
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def matrix_flops(launch: Any) -> int:
    formula = _FORMULAS.get(kernel_name(launch))
    arguments = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.keywords
    return formula(grid=launch.grid, **arguments) if formula else 0
