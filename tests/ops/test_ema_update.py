import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tilefuse
from tests.support.accuracy import assert_accurate, assert_same_bits, dtypes, each_shape, label, with_dtypes
from tilefuse.check import ema_update_call


@each_shape(  # the tensors' lengths
    small=[(1,), (15, 16, 17), (0, 1025, 0, 3)],
    big=[(300001, 5, 65536, 70000), (7,) * 20 + (40000,)],
)
def test_sizes(device, shape, dtype):
    assert_accurate(ema_update_call(shapes=[(length,) for length in shape]).to(device, dtype))


@pytest.mark.big
def test_hundreds_of_tensors(device):
    assert_accurate(ema_update_call(shapes=[(length,) for length in range(1, 400)]).to(device))


def test_any_number_of_dimensions_in_layouts_that_differ(device):
    call = ema_update_call(shapes=[(), (5, 3, 2, 2), (5, 3, 2, 2), (5, 3, 2, 2), (2, 1, 2, 3, 2, 2)]).to(
        device
    )
    last = {"averages[1]", "parameters[2]", "averages[3]", "parameters[3]"}
    assert_accurate(call.map(lambda name, x: x.to(memory_format=torch.channels_last) if name in last else x))


@pytest.mark.parametrize("step", [1, 2])
def test_no_memory_around_an_average_is_written(device, step):
    whole = torch.zeros(5, 40, device=device)
    average, expected = whole[1:4, 3:36:step], whole.clone()
    tilefuse.ema_update_([average], [torch.ones_like(average)], 0.75)
    expected[1:4, 3:36:step] = 0.25
    assert_same_bits(whole, expected)


@pytest.mark.parametrize(("momentum", "source"), [(0, "parameters"), (1, "averages")])
def test_a_momentum_of_0_copies_and_1_changes_nothing(device, momentum, source):
    call = ema_update_call(momentum=momentum).to(device)
    assert_same_bits(call(), call.arguments[source])


def test_an_average_equal_to_its_parameter_is_unchanged(device):
    call = ema_update_call(momentum=0.996).to(device)
    averages = call.arguments["averages"]
    assert_same_bits(call.replace(parameters=[x.clone() for x in averages])(), averages)


@pytest.mark.parametrize("length", [5, pytest.param(300001, marks=pytest.mark.big)])
def test_a_tied_weight_that_is_listed_twice_is_updated_twice(device, length):
    average = torch.zeros(length, device=device)
    tilefuse.ema_update_([average, average], [torch.ones_like(average)] * 2, 0.5)
    assert (average == 0.75).all()


def test_float32_averages_follow_half_parameters_at_a_high_momentum(device):
    call = ema_update_call(momentum=0.9999).to(device)
    assert_accurate(with_dtypes(call, **{"parameters[0]": torch.bfloat16, "parameters[1]": torch.float16}))


@pytest.mark.per_backend
def test_a_models_parameters_and_buffers(device):
    student = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).to(device)
    teacher = copy.deepcopy(student)
    student(torch.randn(5, 3, device=device)).sum().backward()
    torch.optim.SGD(student.parameters(), lr=1).step()
    expected = {
        name: (3 * teacher.state_dict()[name] + x) / 4 if x.is_floating_point() else x
        for name, x in student.state_dict().items()
    }
    tilefuse.ema_update_(teacher.parameters(), student.parameters(), 0.75)
    tilefuse.ema_update_(teacher.buffers(), student.buffers(), 0.75)
    torch.testing.assert_close(teacher.state_dict(), expected)
    assert all(x.is_leaf and x.requires_grad for x in teacher.parameters())


@pytest.mark.per_backend
def test_autograd_sees_the_change(device):
    average = torch.ones(3, device=device)
    loss = (average * torch.ones(3, device=device, requires_grad=True)).sum()
    tilefuse.ema_update_([average], [2 * average], 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), max_size=4), st.floats(0, 0.92), dtypes)
def test_any_call(device, shapes, momentum, dtype):
    torch.manual_seed(0)
    assert_accurate(ema_update_call(shapes=shapes, momentum=momentum).to(device, dtype), cancelling=1)


@pytest.mark.parametrize(
    ("second", "momentum", "error", "message"),
    [
        (torch.zeros(3).bfloat16(), 0.996, ValueError, r"averages\[1\] is torch.bfloat16, which would round"),
        (torch.zeros(3).half(), 0.996, ValueError, r"averages\[1\] is torch.float16, which would round"),
        (torch.zeros(1).expand(3), 0.5, ValueError, r"averages\[1\] is expanded"),
        (torch.zeros(4), 0.5, ValueError, r"averages\[1\] is on cpu with shape \(4,\), but"),
        (torch.zeros(3), 1.5, ValueError, "momentum must be from 0 to 1"),
        (torch.zeros(3), math.nan, ValueError, "momentum must be from 0 to 1"),
        (torch.zeros(3), torch.tensor(0.5), TypeError, "momentum must be a number"),
    ],
    ids=lambda x: label(x.dtype) if isinstance(x, torch.Tensor) else None,
)
def test_a_refused_call_changes_nothing(second, momentum, error, message):
    first = torch.zeros(3)
    with pytest.raises(error, match=message):
        tilefuse.ema_update_([first, second], [torch.ones(3)] * 2, momentum)
    assert not first.any()


def test_lists_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="averages has 1 tensors, but parameters has 2"):
        tilefuse.ema_update_([torch.zeros(3)], [torch.ones(3)] * 2, 0.5)
