"""The flops of a Triton launch's `tl.dot` calls, from the formulas in each op's `OpInfo.kernel_flops`.

A kernel with no formula counts as 0. tests/support/flops.py checks both against Triton's interpreter.
"""

from typing import Any

from tilefuse.opinfo import op_infos

_FORMULAS = {name: formula for info in op_infos() for name, formula in info.kernel_flops.items()}


def kernel_name(launch: Any) -> str:
    function = launch.kernel.fn
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def matrix_flops(launch: Any) -> int:
    formula = _FORMULAS.get(kernel_name(launch))
    arguments = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.keywords
    return formula(grid=launch.grid, **arguments) if formula else 0
