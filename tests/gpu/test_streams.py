"""Every op queues its work on the current stream and device, and never waits for it."""

import pytest
import torch

from tests.support.accuracy import assert_same_bits
from tests.support.calls import tracking

# Deterministic mode changes the PyTorch calls around the kernels, and some of those then wait.
pytestmark = [pytest.mark.only_on("triton", "cuda"), pytest.mark.unpoisoned]


def forward_backward(call):
    """Outputs and gradients. Unlike `call.results` it makes no random grad_outputs on the host."""
    call = call.tracked()
    outputs = call()
    with_grad, leaves = tracking(outputs), tracking(call.floats().values())
    gradients = torch.autograd.grad(with_grad, leaves, [x.detach() for x in with_grad]) if leaves else ()
    return [*(output.detach() for output in outputs), *gradients]


def with_other_values(call):
    """Shifted as well as scaled, since some ops normalise their rows."""
    return call.map(lambda _, x: x * 0.75 + 0.1 if x.is_floating_point() else x.flip(0))


def overwrite(call, source):
    for tensor, values in zip(call.tensors().values(), source.tensors().values(), strict=True):
        tensor.copy_(values)


def test_a_captured_graph_replays_on_new_inputs(call):
    inputs = [with_other_values(call), call.map(lambda _, x: x.clone())]
    expected = [forward_backward(x) for x in inputs]  # which also compiles the kernels
    assert not torch.equal(expected[0][0], expected[1][0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = forward_backward(call)
    for source, results in zip(inputs, expected, strict=True):
        overwrite(call, source)
        graph.replay()
        assert_same_bits(captured, results)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("scalars", ["tensors", "numbers"])
def test_there_is_no_host_sync(call, scalars):
    if scalars == "numbers":
        call = call.map(lambda _, x: x if x.ndim else x.item())
    expected = forward_backward(call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = forward_backward(call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(results, expected)


def test_work_stays_on_a_side_stream(call):
    source = with_other_values(call)
    expected = forward_backward(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        forward_backward(call)  # fills this stream's memory pool: growing it later might wait for the GPU
        torch.cuda._sleep(200_000_000)  # cycles. A kernel on another stream would now read the old values.
        overwrite(call, source)
        results = forward_backward(call)
    torch.cuda.synchronize()
    assert_same_bits(results, expected)


def test_tensors_on_a_device_that_is_not_the_current_one(call):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    results = forward_backward(call.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert {x.device.index for x in results} == {1}
    torch.testing.assert_close(results, forward_backward(call), check_device=False)
