"""Launches, matrix flops, bytes and memory of the contrastive losses and the affinity readout."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")

import tilefuse
from benchmarks.counts.table import count_case
from tests.support.accuracy import label
from tilefuse.backends.tuning import budget
from tilefuse.opinfo.core import MIB, Case

PRECISIONS = {
    "bfloat16": {"dtype": torch.bfloat16},
    "float16": {"dtype": torch.float16},
    "tf32": {"dtype": torch.float32, "tf32": True},
    "float32": {"dtype": torch.float32},
}
WIDTHS = 64, 128, 256, 384, 512, 768, 1024, 2048


def clip(images, texts, scale):
    return tilefuse.nn.ClipLoss()(images, texts, scale)


def pair(inputs, batch, width):
    return inputs.normal(batch, width, grad=True), inputs.normal(batch, width, grad=True)


def learnable_scale(inputs):
    return torch.ones((), device=inputs.device, requires_grad=True)


# name: (the call, its arguments, eager's flops), for a batch of n and a width of d
FORMS = {
    "nt_xent": (tilefuse.nt_xent, pair, lambda n, d: 6 * (2 * n) ** 2 * d),
    "clip": (
        clip,
        lambda inputs, n, d: (*pair(inputs, n, d), learnable_scale(inputs)),
        lambda n, d: 6 * n * n * d,
    ),
    "symmetric": (partial(tilefuse.info_nce, symmetric=True), pair, lambda n, d: 6 * n * n * d),
    "in-batch": (tilefuse.info_nce, pair, lambda n, d: 6 * n * n * d),
    "queue": (
        tilefuse.info_nce,
        lambda inputs, n, d: (*pair(inputs, n, d), inputs.normal(2 * n, d)),
        lambda n, d: 4 * n * 2 * n * d,
    ),
    "negatives": (
        tilefuse.info_nce,
        lambda inputs, n, d: (*pair(inputs, n, d), inputs.normal(2 * n, d, grad=True)),
        lambda n, d: 6 * n * 2 * n * d,
    ),
    "hard": (
        partial(tilefuse.info_nce, in_batch=True),
        lambda inputs, n, d: (*pair(inputs, n, d), inputs.normal(n, d, grad=True)),
        lambda n, d: 6 * n * 2 * n * d,
    ),
    "siglip": (partial(tilefuse.siglip_loss, scale=10.0), pair, lambda n, d: 6 * n * n * d),
    "supcon": (
        tilefuse.supcon,
        lambda inputs, n, d: (inputs.normal(n, d, grad=True), torch.arange(n, device=inputs.device)),
        lambda n, d: 6 * n * n * d,
    ),
    "affinity": (
        tilefuse.affinity_readout,
        lambda inputs, n, d: (
            *(inputs.normal(2, n, d, grad=True) for _ in range(2)),
            inputs.normal(2, n, 16),
        ),
        lambda n, d: 2 * n * n * (6 * d + 4 * 16),
    ),
    "attention": (
        tilefuse.affinity_readout,
        lambda inputs, n, d: tuple(inputs.normal(2, n, d, grad=True) for _ in range(3)),
        lambda n, d: 2 * n * n * 12 * d,
    ),
}


def counts(form, batch, width, precision="bfloat16", architecture="sm_90"):
    function, arguments, _ = FORMS[form]
    case = Case(
        form,
        "",
        "cuda",
        lambda inputs: arguments(inputs, batch, width),
        function,
        [],
        **PRECISIONS[precision],
    )
    return count_case(case, architecture=architecture)


@pytest.mark.parametrize("precision", ["bfloat16", "tf32", "float32"])
@pytest.mark.parametrize("form", FORMS)
def test_at_most_eight_sixths_of_eagers_flops(form, precision):
    for batch in (256, 2048, 8192):
        for width in WIDTHS:
            ours, eager = counts(form, batch, width, precision), FORMS[form][2](batch, width)
            # affinity_readout also computes delta = rowsum(dO * O), in a small product of its own.
            linear = 2 * 2 * batch * 16 * {"affinity": 16, "attention": width}.get(form, 0)
            assert 0 < 6 * (ours.flops - linear) <= 8 * eager, (batch, width)
            assert precision != "float32" or ours.triton_flops == 0, (batch, width)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "tf32"])
@pytest.mark.parametrize("form", ["nt_xent", "clip", "symmetric"])
def test_five_launches_up_to_a_batch_of_1024(form, precision, architecture):
    for batch in (8, 256, 1000, 1024):
        for width in (128, 512, 768, 1024):
            assert counts(form, batch, width, precision, architecture).launches <= 5, (batch, width)


def test_narrow_features_use_the_register_design():
    """The scores are never written to memory: the matrix alone would take 512 MiB."""
    for form in ("nt_xent", "queue"):
        assert counts(form, 8192, 128).bytes < 64 * MIB


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("form", FORMS)
def test_memory_is_linear_past_the_budget(form, precision, monkeypatch):
    monkeypatch.setattr(budget, "_budget", 64 * MIB)
    for batch, width in [(8192, 128), (16384, 128), (8192, 768)]:
        floats = 16 * 4 * batch * width  # the gradients, unit rows and sums, with room to spare
        assert counts(form, batch, width, precision).peak_bytes < 64 * MIB + floats, (batch, width)


@pytest.mark.parametrize(("form", "width"), [("nt_xent", 128), ("clip", 128), ("clip", 768)], ids=label)
def test_a_batch_of_262144_fits_where_the_matrix_would_take_128_gib(form, width):
    assert counts(form, 262144, width).peak_bytes < 256 * MIB + 16 * 262144 * width
