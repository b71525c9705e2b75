"""Native kernels skip PyTorch's dispatcher only when no mode, tracer or profiler is active."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tilefuse
from tests.support.accuracy import assert_same_bits
from tests.support.calls import Launches, tracking

pytestmark = [pytest.mark.only_on("native"), pytest.mark.per_backend]


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if str(function).startswith("tilefuse."):
            self.seen.append(function)
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("mode", [Launches, Functions])
def test_a_mode_sees_the_operator_and_changes_no_bit(call, mode):
    expected = call.results()
    with mode() as observer:
        actual = call.results()
    assert observer.seen
    assert_same_bits(actual, expected)


@pytest.mark.samples("nt_xent", "ema_update_")
def test_the_profiler_sees_the_operator(call):
    with torch.autograd.profiler.profile() as profile:
        call.results()
    assert any(event.name.startswith("tilefuse::") for event in profile.function_events)


def test_tensors_that_are_negated_lazily(call):
    names = [name for name in call.floats() if not name.startswith("averages")]  # PyTorch writes to none
    lazy = call.map(lambda name, x: torch._neg_view(-x) if name in names else x)
    assert_same_bits(lazy.results(), call.results())


@pytest.mark.samples("dino_loss", "ibot_loss")  # PyTorch refuses the others, which have optional gradients
def test_a_batch_of_cotangents(call):
    call = call.tracked()
    output, leaves = call()[0], tracking(call.floats().values())
    cotangents = torch.randn(2, *output.shape)
    together = torch.autograd.grad(
        output, leaves, cotangents, is_grads_batched=True, retain_graph=True, allow_unused=True
    )
    second = torch.autograd.grad(output, leaves, cotangents[1], allow_unused=True)
    assert_same_bits([x if x is None else x[1] for x in together], list(second))


def test_a_temperature_first_used_in_inference_mode_works_in_training(target):
    x = torch.randn(4, 3, requires_grad=True)
    with torch.inference_mode():
        expected = tilefuse.nt_xent(x, temperature=0.4321).item()
    loss = tilefuse.nt_xent(x, temperature=0.4321)
    loss.backward()
    assert loss.item() == expected
