from torch import Tensor


def poly(z: Tensor, coefficients: Tensor) -> Tensor:
    """Each neuron's cubic, by Horner's rule. See `tilefuse.poly`."""
    c0, c1, c2, c3 = coefficients.unbind(1)
    return c0 + z * (c1 + z * (c2 + z * c3))


def poly_derivative(z: Tensor, coefficients: Tensor) -> Tensor:
    """The derivative of `poly` with respect to `z`."""
    _, c1, c2, c3 = coefficients.unbind(1)
    return c1 + z * (2 * c2 + z * (3 * c3))
