"""Triton's interpreter is slow, so the tests give it less to do."""

import os

INTERPRETED = os.environ.get("TILEFUSE_BACKEND") == "triton" and os.environ.get("TRITON_INTERPRET") == "1"

# Sizes for the tests of what all ops promise; the rest get a batch of 3. Each op's own tests cross tiles.
ONE_TILE = {
    "info_nce-queue": {"batch": 3, "queue": 9},
    "affinity_readout": {"references": 9, "targets": 5, "width": 7},
    "dual_stream": {"batch": 2, "widths": (3, 7, 5)},
    "dual_stream-narrowing": {"batch": 2, "widths": (7, 3, 5)},
    "dino_loss": {"batch": 2, "prototypes": 9},
    "dino_head_loss": {"batch": 2, "prototypes": 9, "width": 7, "teacher_width": 5},
    "koleo": {"batch": 5, "width": 7},
    "sinkhorn": {"batch": 3, "prototypes": 9, "iterations": 2},
    "knn": {"batch": 3, "rows": 9, "k": 2},
    "propagate_labels": {"batch": 3, "columns": 3, "width": 7, "top_k": 2, "radius": 1},
}
# These launch the kernels of another sample, so those tests leave them out.
BORROWERS = ("ibot_loss", "ibot_head_loss", "sinkhorn_center")
