"""Which networks go to the CUDA C++ back end. test_dual_stream.py checks these limits in the bindings."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import tilefuse
from tests.cuda.networks import AT_THE_LIMITS, PAST_THE_LIMITS
from tests.support.accuracy import label
from tilefuse.backends.cuda import limits
from tilefuse.check import dual_stream_call


@pytest.fixture(autouse=True)
def _not_forced_to_cuda():
    with tilefuse.backend("reference"):
        yield


def network(batch, widths):
    arguments = dual_stream_call(batch, widths).arguments
    return arguments["x"], arguments["weights"]


@pytest.mark.parametrize("shape", [(64, (8, 64, 64)), *AT_THE_LIMITS], ids=label)
def test_narrow_networks_are_taken(shape):
    assert limits.unsupported_reason(*network(*shape)) is None


@pytest.mark.parametrize(("reason", "widths"), [*PAST_THE_LIMITS.items(), ("wider than 128", (129, 1))])
def test_others_are_refused_with_the_reason(reason, widths):
    assert reason in limits.unsupported_reason(*network(2, widths))


def test_a_large_batch_is_taken_only_when_forced():
    large = network(8192, (8, 64, 64))
    assert "tensor cores" in limits.unsupported_reason(*large)
    with tilefuse.backend("cuda"):
        assert limits.unsupported_reason(*large) is None


def test_the_choice_compiles_once_for_each_answer():
    counter = CompileCounter()

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def taken(x, weights):
        return x.new_full((), limits.unsupported_reason(x, weights) is None)

    answers = [bool(taken(*network(batch, (8, 64, 64)))) for batch in (5, 77, 8192, 9001, 31)]
    assert answers == [True, True, False, False, True]
    assert counter.frame_count == 2
