"""The launches, flops, bytes and memory of the dual stream's forward and backward pass."""

from itertools import pairwise

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")

import tilefuse
from benchmarks.counts.recorder import count
from tests.support.accuracy import label
from tilefuse.backends import KERNEL_DTYPES
from tilefuse.check import dual_stream_call
from tilefuse.opinfo.core.compile_case import ARCHITECTURES

DEEP = (784, 128, 128, 128, 128)
each_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=label)


def counts_of(batch, widths, dtype, architecture="sm_90"):
    call = dual_stream_call(1, widths).replace(x=torch.empty(batch, widths[0], device="meta"))
    call = call.to("meta", dtype).tracked()

    def step():
        outputs = call()
        grads = [torch.empty_like(x) for x in outputs]
        torch.autograd.grad(outputs, list(call.differentiable().values()), grads)

    return count(step, architecture)


@each_dtype
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_four_layers_at_4096_rows(dtype, architecture):
    counts = counts_of(4096, DEEP, dtype, architecture)
    assert counts.launches < 40
    # Two layers' tangents are written twice and read three times, and two layers' adjoints once each.
    one_layer = 4096 * 128 * 128 * dtype.itemsize
    assert counts.bytes < 1.2 * 14 * one_layer
    # Per sample: 9 products of 128×128 matrices, and 6 with the Gram matrix (two terms in bfloat16).
    products = 9 + 6 * (2 if dtype == torch.bfloat16 else 1)
    assert counts.flops < 1.03 * products * 4096 * 2 * 128**3


@each_dtype
@pytest.mark.parametrize(
    ("batch", "widths", "launches"), [(1024, (768, 128, 128), 12), (64, (8, 64, 64), 15)], ids=label
)
def test_two_layers(batch, widths, launches, dtype):
    assert counts_of(batch, widths, dtype).launches <= launches


@pytest.mark.parametrize(
    ("batch", "widths"),
    [(4096, DEEP), (65536, DEEP), (4096, (2048, 512, 512, 512)), (4096, (4096, 2048, 2048))],
    ids=label,
)
def test_memory_past_the_budget_is_linear(batch, widths):
    activations = batch * sum(widths)
    parameters = sum(inputs * width for inputs, width in pairwise(widths))
    linear = 4 * (6 * activations + 6 * parameters)  # a few float32 copies of each
    assert counts_of(batch, widths, torch.bfloat16).peak_bytes < tilefuse.memory_budget() + linear
