"""No op stores its matrix of logits or scores, a softmax, or its Jacobians."""

import json
import re
import resource
import sys
from pathlib import Path

import pytest
import torch

from tests.support.calls import reference_of
from tests.support.process import output_of
from tilefuse import check

MATRIX = 256 * 2**20  # bytes that each of these calls would need for it
SIZES = {
    "nt_xent": {"batch": 4096, "width": 8},
    "info_nce": {"batch": 8192, "width": 8},
    "info_nce-symmetric": {"batch": 8192, "width": 8},
    "info_nce-queue": {"batch": 2048, "queue": 32768, "width": 8},
    "info_nce-hard": {"batch": 4096, "queue": 12288, "width": 8},
    "siglip_loss": {"batch": 8192, "width": 8},
    "supcon": {"batch": 8192, "width": 8},
    "affinity_readout": {"batch": 1, "references": 8192, "targets": 8192, "width": 8},
    "dual_stream": {"batch": 4096, "widths": (128, 128, 8)},
    "dino_head_loss": {"batch": 512, "prototypes": 32768, "views": 4, "width": 8, "teacher_width": 8},
    "ibot_head_loss": {"batch": 2048, "prototypes": 32768, "width": 8, "teacher_width": 8},
    "koleo": {"batch": 8192, "width": 8},
    "knn": {"batch": 2048, "rows": 32768, "width": 8},
    "propagate_labels": {"batch": 64, "columns": 64, "frames": 4, "width": 8, "radius": None},
    # Their logits are given, and a third of that size. The last one's gradient would hide later calls' peaks.
    "sinkhorn_center": {"batch": 340, "prototypes": 65536},
    "dino_loss": {"batch": 170, "prototypes": 65536, "views": 2},
}


def peak_bytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts at the parent's peak.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def print_peaks(device):
    """Each call's rise in the process's peak memory, less its results. A reference is the control."""
    torch.set_num_threads(2)
    calls = {name: check.sample(name, **sizes).to(device) for name, sizes in SIZES.items()}
    for name in SIZES:
        check.sample(name).to(device).results()
    start, peaks = peak_bytes(device), {}
    for name, call in calls.items():
        result_bytes = sum(x.nbytes for x in call.results().values())
        peaks[name] = peak_bytes(device) - start - result_bytes
    calls["info_nce"](reference_of(calls["info_nce"]))
    print(json.dumps(peaks | {"reference": peak_bytes(device) - start}))


@pytest.mark.big
@pytest.mark.per_backend
@pytest.mark.only_on("native", "triton")
def test_peak_memory_is_a_fraction_of_the_matrix(target):
    code = f"from tests.ops.promises.test_memory import print_peaks; print_peaks({target.device!r})"
    peaks = json.loads(output_of(code, TILEFUSE_BACKEND=target.backend, TILEFUSE_BUDGET_MIB="16"))
    assert peaks.pop("reference") > MATRIX
    assert max(peaks.values()) < MATRIX / 4, peaks
