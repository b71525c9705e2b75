"""One file per op that says how to check, benchmark and compile it, after PyTorch's `OpInfo`.

Each module here defines `INFO`, an `OpInfo`. `op_infos` finds them by listing this folder, so a new op needs
no entry anywhere else. `core/` has the types, and `shared/` has what several ops have in common.

`tilefuse.check` imports every module here. Import Triton, `tilefuse.kernels` and other packages inside the
functions that use them.
"""

from tilefuse.opinfo.core.registry import op_infos

__all__ = ["op_infos"]
