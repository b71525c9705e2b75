"""Every op works with all of autograd: any subset of gradients, a second pass, and the transforms."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad

from tests.support.accuracy import assert_accurate, assert_same_bits
from tests.support.calls import (
    WITH_GRADIENTS,
    arrays,
    changed,
    ones_backward,
    reference_of,
    tracking,
    with_gradients,
)
from tests.support.interpreter import INTERPRETED
from tilefuse import check


@with_gradients
def test_any_subset_of_the_gradients(call):
    names = list(call.differentiable())
    if len(names) > 4:  # a network's parameters get their gradients together
        subsets = [[], names[:1], names[1:], names[-1:]]
    elif INTERPRETED:
        subsets = [[name] for name in names]
    else:
        subsets = [x for size in range(len(names)) for x in itertools.combinations(names, size)]
    for wrt in subsets:
        assert_accurate(call, wrt=wrt)


@pytest.mark.above_kernels
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode], ids=lambda mode: mode.__name__)
def test_without_gradients(call, mode):
    call = call.tracked()
    with mode():
        outputs = call()
    assert not any(output.requires_grad for output in outputs)
    torch.testing.assert_close(outputs, call(reference_of(call)))


@pytest.mark.above_kernels
def test_no_gradient_reaches_the_other_arguments(call):
    """Such as a teacher that was not detached. A student's temperature that needs one is refused."""
    call = call.tracked(call.floats().keys() - {"student_temperature"})
    for output in tracking(call()):
        output.sum().backward(retain_graph=True)
    assert {name for name, x in call.floats().items() if x.grad is not None} == call.differentiable().keys()


@with_gradients
def test_a_pass_leaves_its_inputs_and_its_graph_as_they_were(call):
    call = call.tracked()
    before = {name: x.detach().clone() for name, x in call.tensors().items()}
    outputs = call()
    values = [output.detach().clone() for output in outputs]
    cotangents = [torch.randn_like(output) for output in tracking(outputs)]
    first, second = (
        torch.autograd.grad(
            tracking(outputs), list(call.differentiable().values()), cotangents, retain_graph=True
        )
        for _ in range(2)
    )
    assert_same_bits((call.tensors(), outputs, second), (before, values, first))


@pytest.mark.above_kernels
@with_gradients
def test_a_second_derivative_is_right_or_raises(call):
    def second_derivatives(function):
        tracked = call.tracked()
        leaves = list(tracked.differentiable().values())
        loss = sum(output.square().mean() for output in tracked(function))
        penalty = sum(grad.square().sum() for grad in torch.autograd.grad(loss, leaves, create_graph=True))
        # With `loss` added, a penalty that autograd dropped gives wrong values and not an error.
        return torch.autograd.grad(loss + penalty, leaves)

    expected = second_derivatives(reference_of(call))
    try:
        actual = second_derivatives(None)
    except RuntimeError as error:
        if 'tilefuse.backend("reference")' not in str(error):
            raise
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.above_kernels
@with_gradients
def test_first_derivatives_are_right_with_create_graph(call):
    call = call.tracked()
    torch.testing.assert_close(
        ones_backward(call, create_graph=True), ones_backward(call), rtol=1e-5, atol=1e-4
    )


def _dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "grad": lambda function, x: torch.func.grad(function)(x),
    "vmap": lambda function, x: torch.vmap(function)(torch.stack([x, x.cos()])),
    "jvp of grad": lambda function, x: torch.func.jvp(torch.func.grad(function), (x,), (x.cos(),)),
    "forward mode": _dual,
}


@pytest.mark.parametrize(
    ("sample_name", "transform"),
    [
        *itertools.product(WITH_GRADIENTS, TRANSFORMS),
        *itertools.product(["sinkhorn", "sinkhorn_center", "knn", "propagate_labels"], ["vmap"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_transforms_go_to_the_reference(unforced, sample_name, transform):
    call = check.sample(sample_name)
    name = arrays(call)[0]

    def through(function):
        def total(x):
            return sum(output.square().sum() for output in changed(call, name, lambda _: x)(function))

        return TRANSFORMS[transform](total, call.tensors()[name])

    assert_same_bits(through(None), through(reference_of(call)))
