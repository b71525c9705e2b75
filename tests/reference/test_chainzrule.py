import torch
from torch.testing import assert_close

from tilefuse import reference


def test_poly_takes_coefficients_in_ascending_powers():
    z, coefficients = torch.tensor([[2.0, -1.0]]), torch.tensor([[1.0, 2, 3, 4], [0, 1, 0, 5]])
    assert reference.poly(z, coefficients).tolist() == [[1 + 4 + 12 + 32, -1 - 5]]


def test_dual_stream_on_known_numbers():
    """h = (x0 + 2 x1 + 1)², then (3 h)³. At x = (1, 0) the gradients are (4, 8), and 1296 times that."""
    weights, biases = [torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0]])], [torch.ones(1), None]
    hidden, norms = reference.dual_stream(torch.tensor([[1.0, 0.0]]), weights, biases, torch.eye(4)[2:, None])
    assert hidden.tolist() == [[12**3]]
    assert norms.tolist() == [[80, 80 * 1296**2]]


def test_a_linear_networks_norms_are_those_of_its_weights_products():
    first, second = torch.randn(5, 7), torch.randn(3, 5)
    identities = [torch.eye(4)[1].repeat(width, 1) for width in (5, 3)]
    _, norms = reference.dual_stream(torch.randn(2, 7), [first, second], [None, None], identities)
    assert_close(norms, torch.stack([first.norm(), (second @ first).norm()]).square().expand(2, 2))
