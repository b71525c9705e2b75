"""The dual stream's chunks and tiles, which the op's own tests cross only at sizes too large to interpret."""

import pytest
import torch

import tilefuse
from tests.support.accuracy import assert_accurate, label
from tests.support.flops import assert_flops_as_counted, interpreted_only
from tilefuse.check import dual_stream_call

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")


@pytest.fixture
def set_budget():
    before = tilefuse.memory_budget()
    yield tilefuse.set_memory_budget
    tilefuse.set_memory_budget(before)


@pytest.mark.parametrize("widths", [(3, 7, 5), (7, 3, 5, 4), (7, 3, 5, 4, 6)], ids=label)
def test_a_sample_a_chunk(device, widths, set_budget):
    set_budget(0)
    assert_accurate(dual_stream_call(3, widths).to(device))


def test_a_last_chunk_with_fewer_samples_than_splits(device, set_budget):
    set_budget(2 * (5 + 4) * 3 * 4)  # two samples' tangents and adjoints
    assert_accurate(dual_stream_call(3, (7, 3, 5, 4)).to(device))


@pytest.mark.parametrize("widths", [(7, 3, 257), (7, 3, 257, 2)], ids=label)
def test_many_partials_are_summed_after_each_chunk(device, widths, set_budget):
    set_budget(0)
    assert_accurate(dual_stream_call(2, widths).to(device))


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [
        ((131, 130, 129), torch.bfloat16),
        ((67, 66, 129, 130), torch.bfloat16),
        (
            (3, 5, 7, 9, 129, 4, 6, 3),
            torch.float32,
        ),  # layers that share a launch, on both sides of a wide one
        ((9, 5, 33, 20, 17), torch.float32),
    ],
    ids=label,
)
def test_layers_of_several_tiles(device, widths, dtype):
    assert_accurate(dual_stream_call(1, widths).to(device, dtype))


def test_more_layers_than_a_launch_takes(device):
    assert_accurate(dual_stream_call(1, (3, *[2] * 11)).to(device))


@interpreted_only
@pytest.mark.parametrize(
    ("widths", "dtype"),
    [((40, 35, 20, 33, 5), torch.bfloat16), ((3, 130, 5), torch.float32), ((7, 3, 20, 4, 5), torch.float32)],
    ids=label,
)
def test_flops_as_counted(device, widths, dtype):
    names = assert_flops_as_counted(dual_stream_call(2, widths).to(device, dtype).results)
    assert len(names) == 7
