"""Triton's interpreter is slow, so the tests give it less to do."""

import os

from tilefuse.opinfo import op_infos

INTERPRETED = os.environ.get("TILEFUSE_BACKEND") == "triton" and os.environ.get("TRITON_INTERPRET") == "1"

_SIZES = {name: sizes for info in op_infos() for name, sizes in info.interpreter_sizes.items()}
# Sizes that fit one tile, for tests/ops/promises. Each op's own tests cover several tiles.
ONE_TILE = {name: sizes for name, sizes in _SIZES.items() if sizes is not None}
# Those tests skip these samples, which launch the same kernels as another.
REDUNDANT_SAMPLES = [name for name, sizes in _SIZES.items() if sizes is None]
