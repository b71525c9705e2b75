"""The softmax kernels' own seams, at sizes that the interpreter can run. The ops' tests cover the rest."""

import pytest
import torch

from tests.support.accuracy import assert_accurate, each_dtype, label
from tilefuse import check
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.ops.info_nce import against_negatives

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")

SPLIT_CANDIDATES = {
    "nt_xent": lambda: check.nt_xent_call(130, 5, reduction="none"),
    "queue": lambda: check.info_nce_call(3, 5, 600, reduction="none"),
    "queries": lambda: check.info_nce_call(260, 5, 3, reduction="none"),
    "references": lambda: check.affinity_readout_call(2, 600, 3, 5, 3),
    "targets": lambda: check.affinity_readout_call(2, 3, 260, 5, 3),
}
SEVERAL_CHUNKS = {
    "nt_xent": lambda: check.nt_xent_call(5, 300),
    "nt_xent-widest": lambda: check.nt_xent_call(3, 2048),
    "queue": lambda: check.info_nce_call(5, 300, 7),
    "symmetric": lambda: check.info_nce_call(5, 300, symmetric=True, normalize=False, temperature=9.0),
    "affinity": lambda: check.affinity_readout_call(2, 7, 5, 270, 260, temperature=torch.tensor(9.0)),
}


@pytest.mark.parametrize("make", SPLIT_CANDIDATES.values(), ids=SPLIT_CANDIDATES)
def test_candidates_split_among_programs(device, make):
    with forced_design("registers"):
        assert_accurate(make().to(device, torch.float16))


@pytest.mark.parametrize("make", SEVERAL_CHUNKS.values(), ids=SEVERAL_CHUNKS)
def test_results_wider_than_a_program(device, make):
    assert_accurate(make().to(device, torch.bfloat16))


@pytest.mark.parametrize(("start", "span"), [(0, 1), (31, 1), (62, 2), (31, 3)], ids=label)
@pytest.mark.parametrize("design", ["registers", "slabs"])
def test_skipped_negatives_at_the_tiles_corners(device, start, span, design, monkeypatch):
    # Exact products through the register design too, which TF32 alone would reach.
    monkeypatch.setattr("tilefuse.kernels.info_nce._fits_registers", lambda _: design == "registers")
    monkeypatch.setattr("tilefuse.kernels.info_nce.plan", lambda *_: (design == "registers", False))

    def skipping(query, key, negatives, temperature):
        if query.dtype == torch.float32:
            return against_negatives(query, key, negatives, temperature, "triton", (start, span), False)
        rows, columns = (torch.arange(len(x), device=device) for x in (query, negatives))
        logits = (query @ negatives.T).masked_fill((start + rows[:, None]) // span == columns // span, -1e9)
        own = (query * key).sum(1, keepdim=True)
        return -(torch.cat([own, logits], 1) / temperature).log_softmax(1)[:, 0]

    call = check.info_nce_call(66, 4, 131).to(device)
    call = check.Call("info_nce", **call.tensors() | {"temperature": torch.tensor(3.0, device=device)})
    expected = call.map(lambda _, x: x.double()).results(skipping)
    torch.testing.assert_close(call.results(skipping), expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@each_dtype
def test_one_reference_gives_the_features_no_gradient(device, dtype):
    results = check.affinity_readout_call(references=1, channels=40).to(device, dtype).results()
    for name in ("reference", "target"):
        assert results[f"gradient of {name}"].abs().max() < 1e-5
