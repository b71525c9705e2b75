from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse
from tests.support.accuracy import assert_accurate, dtypes, each_dtype, each_shape, label
from tilefuse.check import dual_stream_call

# The input's width, then the layers'. Where the input is the wider, kernels factor weights[0].
NARROW = [(1, 1), (3, 17), (13, 3), (5, 9, 17, 3), (13, 5, 9), (8, 8, 8)]
each_narrow_network = pytest.mark.parametrize("widths", NARROW, ids=label)


@pytest.mark.narrow
@each_dtype
@each_narrow_network
def test_narrow_networks(device, widths, dtype):
    assert_accurate(dual_stream_call(3, widths).to(device, dtype))


@pytest.mark.narrow
@pytest.mark.big
@pytest.mark.parametrize(("batch", "widths"), [(64, (8, 64, 64)), (1001, (3, 17, 9))], ids=label)
def test_many_samples(device, batch, widths):
    assert_accurate(dual_stream_call(batch, widths).to(device))


@each_shape(  # batch, widths
    small=[(1, (130, 17, 3)), (2, (17, 65, 3, 33)), (17, (2, 1, 3))],
    big=[
        (9, (200, 64, 64)),
        (5, (784, 128, 128, 128)),
        (3, (70, 300, 97, 130)),
        (2, (300, 270, 33)),
        (2, (2048, 33, 400)),
    ],
)
def test_sizes(device, shape, dtype):
    assert_accurate(dual_stream_call(*shape).to(device, dtype))


def by_jacrev(x, weights, biases, coefficients):
    """The same results from autograd, with no explicit Jacobian recursion."""

    def hidden(depth, sample):
        for weight, bias, cubic in list(zip(weights, biases, coefficients, strict=True))[:depth]:
            z = weight @ sample + bias
            sample = sum(cubic[:, power] * z**power for power in range(4))
        return sample

    depths = range(1, len(weights) + 1)
    jacobians = [torch.vmap(torch.func.jacrev(partial(hidden, depth)))(x) for depth in depths]
    norms = torch.stack([jacobian.square().sum((1, 2)) for jacobian in jacobians], dim=1)
    return torch.vmap(partial(hidden, len(weights)))(x), norms


@pytest.mark.narrow
@each_narrow_network
def test_against_jacrev(device, widths):
    call = dual_stream_call(3, widths).to(device)
    expected = call.to(device, torch.float64).results(by_jacrev)
    torch.testing.assert_close(call.results(), expected, rtol=1e-4, atol=1e-5, check_dtype=False)


DEGENERATE = {
    "rank 1": lambda weight: weight[:, :1] * weight[:1] * 4,
    "equal rows": lambda weight: weight[[0, 1, 0, 1, 2]],
    "nearly equal rows": lambda weight: weight[[0, 1, 0, 1, 2]] + 1e-4 * weight,
    "a zero row": lambda weight: weight.index_fill(0, torch.tensor(1), 0),
    "rows of all scales": lambda weight: weight * torch.logspace(0, -6, 5)[:, None],
    "zero": torch.zeros_like,
}


@pytest.mark.narrow
@pytest.mark.parametrize("inputs", [3, 13])  # at 13, the native kernel factors it
@pytest.mark.parametrize("degrade", DEGENERATE.values(), ids=DEGENERATE)
def test_a_degenerate_first_weight(device, inputs, degrade):
    call = dual_stream_call(3, (inputs, 5, 9))
    weights = call.arguments["weights"]
    weights[0] = degrade(weights[0])
    assert_accurate(call.to(device))


@pytest.mark.narrow
def test_neurons_with_a_zero_derivative(device):
    call = dual_stream_call(3, (13, 5, 9))
    for cubics in call.arguments["coefficients"]:
        cubics[1, 1:] = 0
    assert_accurate(call.to(device))


@pytest.mark.narrow
@pytest.mark.parametrize("absent", [[0], [0, 1]], ids=label)
def test_layers_without_bias(device, absent):
    call = dual_stream_call(3)
    for layer in absent:
        call.arguments["biases"][layer] = None
    assert_accurate(call.to(device))


@pytest.mark.narrow
@pytest.mark.parametrize("used", [0, 1], ids=["hidden", "norms"])
def test_a_loss_on_one_output_alone(device, used):
    call = dual_stream_call(3).to(device)

    def gradients(dual_stream):
        leaves = call.tracked()
        loss = leaves(dual_stream)[used].sum(1).mean()
        return torch.autograd.grad(loss, list(leaves.floats().values()), materialize_grads=True)

    torch.testing.assert_close(gradients(tilefuse.dual_stream), gradients(tilefuse.reference.dual_stream))


@given(st.integers(1, 5), st.lists(st.integers(1, 24), min_size=2, max_size=5), dtypes)
def test_any_call(device, batch, widths, dtype):
    torch.manual_seed(0)
    assert_accurate(dual_stream_call(batch, widths).to(device, dtype))


@pytest.mark.parametrize(
    "lists", [{"biases": [None]}, {"weights": [], "biases": [], "coefficients": []}], ids=["uneven", "empty"]
)
def test_each_list_needs_one_entry_per_layer(lists):
    with pytest.raises(
        ValueError, match="weights, biases and coefficients must each have one entry per layer"
    ):
        dual_stream_call(**lists)()


@pytest.mark.narrow
@pytest.mark.only_on("cuda")
def test_the_cuda_back_end_refuses_a_wide_network(device):
    with pytest.raises(RuntimeError, match="'cuda' back end is forced but cannot run dual_stream"):
        dual_stream_call(3, (784, 256, 256)).to(device)()
