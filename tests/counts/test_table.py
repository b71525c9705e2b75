"""The counts of every case of the GPU benchmark, against eager PyTorch's, and their table in docs/gpu.md."""

from pathlib import Path

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")

from benchmarks.counts import table

SOFTMAX_OPS = (
    "nt_xent",
    "info_nce",
    "clip_loss",
    "siglip_loss",
    "supcon",
    "affinity_readout",
    "dino_head_loss",
    "ibot_head_loss",
)
# float32 without TF32 has no fused product, and past the budget it computes its scores twice.
BYTES_OVER_EAGERS = {"affinity_readout B=8 R=3072 T=1024 D=64 C=16 float32": 1.5}
LAUNCHES = {
    "nt_xent B=256 D=128": 5,
    "nt_xent B=1024 D=128": 5,
    "clip_loss B=256 D=512": 5,
    "clip_loss B=1024 D=768": 5,
    "dino_head_loss V=10 G=2 B=256 K=65536 D=256": 29,
    "dual_stream B=4096 784→128→128→128→128": 39,
}


@pytest.mark.parametrize("name", table.CASES)
def test_each_case_keeps_its_bounds_and_its_row_in_the_docs(name):
    case, (ours, eager) = table.CASES[name], table.row(name)
    assert 0 < ours.launches <= LAUNCHES.get(name, 99)
    if case.dtype == torch.float32 and not case.tf32 and case.op != "dual_stream":
        assert ours.triton_flops == 0
    if eager and case.op in SOFTMAX_OPS:
        assert 6 * ours.flops <= 8 * eager.flops
    if eager and ours.bytes > 64 * 2**20:  # below that, launch overhead dominates
        assert ours.bytes <= BYTES_OVER_EAGERS.get(name, 1) * eager.bytes

    if torch.__version__ >= "2.14":  # earlier releases need a launch more for each slab
        docs = (Path(__file__).parents[2] / "docs/gpu.md").read_text(encoding="utf-8")
        assert f"| {name} | {ours.launches} |" in docs, "run `python -m benchmarks.counts`"


def test_the_named_cases_are_in_the_benchmark():
    assert LAUNCHES.keys() | BYTES_OVER_EAGERS.keys() <= table.CASES.keys()


def test_clip_at_32768_takes_a_quarter_of_eagers_memory():
    ours, eager = table.row("clip_loss B=32768 D=768")
    assert ours.peak_bytes < eager.peak_bytes / 4
