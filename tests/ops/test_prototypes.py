"""`normalize_prototypes` of both head losses."""

import pytest
import torch
import torch.nn.functional as F

import tilefuse
from tests.support.accuracy import assert_accurate, each_dtype
from tilefuse.check import dino_head_loss_call, ibot_head_loss_call

pytestmark = pytest.mark.per_backend
# With few rows for their width the logits are scaled, and otherwise the prototypes.
CALLS = {
    "dino, few rows": lambda: dino_head_loss_call(2, 33),
    "dino, many rows": lambda: dino_head_loss_call(3, 33, width=4, teacher_width=3),
    "ibot, few rows": lambda: ibot_head_loss_call(5, 33),
    "ibot, many rows": lambda: ibot_head_loss_call(9, 33, width=4, teacher_width=3),
}


@pytest.fixture(params=CALLS)
def call(request, device):
    def with_unequal_norms(name, x):
        return x * torch.logspace(-1, 1, len(x))[:, None] if name.endswith("weight") else x

    return CALLS[request.param]().map(with_unequal_norms).replace(normalize_prototypes=True).to(device)


def normalized_outside(call):
    def function(student_weight, teacher_weight, normalize_prototypes, **arguments):
        weights = {
            "student_weight": F.normalize(student_weight),
            "teacher_weight": F.normalize(teacher_weight),
        }
        return getattr(tilefuse, call.op)(**weights, **arguments)

    return function


@each_dtype
def test_it_is_accurate(call, device, dtype):
    assert_accurate(call.to(device, dtype))


@pytest.mark.above_kernels
@pytest.mark.parametrize(
    "wrt", [["student"], ["student_weight"], ["student", "student_weight"]], ids="+".join
)
def test_it_equals_normalizing_first(call, wrt):
    expected = call.results(normalized_outside(call), wrt=wrt)
    torch.testing.assert_close(call.results(wrt=wrt), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.above_kernels
def test_a_prototype_of_zeros_stays_zero(call):
    call.arguments["student_weight"][0] = call.arguments["teacher_weight"][1] = 0
    torch.testing.assert_close(call.results(), call.results(normalized_outside(call)), rtol=1e-4, atol=1e-5)


@pytest.mark.above_kernels
def test_a_second_backward_pass_gives_the_same_gradients(call):
    call = call.tracked()
    loss, leaves = call()[0], list(call.differentiable().values())
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.above_kernels
def test_a_second_derivative_raises(call):
    call = call.tracked()
    weight = call.arguments["student_weight"]
    (gradient,) = torch.autograd.grad(call()[0], weight, create_graph=True)
    with pytest.raises(RuntimeError, match=r"twice|no derivative"):
        gradient.sum().backward()


@pytest.mark.above_kernels
def test_it_compiles_into_one_graph(device):
    call = CALLS["dino, few rows"]().replace(normalize_prototypes=True).to(device)
    assert_accurate(call, torch.compile(tilefuse.dino_head_loss, fullgraph=True, backend="aot_eager"))
    torch.compiler.reset()
