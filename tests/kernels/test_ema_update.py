"""The table of addresses, and the two ways through a pair, at sizes that the interpreter can run."""

import pytest
import torch

import tilefuse
from tests.support.accuracy import assert_same_bits, each_dtype

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")

from tilefuse.kernels import ema_update  # noqa: E402


def halved(averages, parameters):
    return [(average + parameter) / 2 for average, parameter in zip(averages, parameters, strict=True)]


@each_dtype
def test_pairs_of_several_chunks(device, monkeypatch, dtype):
    """Aligned with a tail, exactly a chunk, misaligned, and transposed. Nothing between them changes."""
    monkeypatch.setattr(ema_update, "CHUNK", 2048)
    own, theirs = torch.randint(-50, 50, (2, 11000)).to(device, dtype)

    def carve(x):
        return [x[:4100], x[4112:6160], x[6177:8277], x[8304:10404].view(30, 70)]

    averages, parameters, expected = carve(own), carve(theirs), own.clone()
    parameters[-1] = parameters[-1].view(70, 30).T
    for part, values in zip(carve(expected), halved(averages, parameters), strict=True):
        part.copy_(values)
    tilefuse.ema_update_(averages, parameters, 0.5)
    assert_same_bits(own, expected)


def test_a_graph_keeps_its_table_when_others_replace_it(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    average, parameter = torch.zeros(5, device=device), torch.ones(5, device=device)
    tilefuse.ema_update_([average], [parameter], 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tilefuse.ema_update_([average], [parameter], 0.5)
    for other in torch.zeros(40, 5, device=device):
        tilefuse.ema_update_([other], [parameter], 0.5)
    graph.replay()
    assert (average == 0.75).all()
