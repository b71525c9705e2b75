"""A ChainzRule network's values and its Jacobians' squared norms, and their gradients.

The Jacobians depend on a sample only through the slopes p'(z). So `dual_values` runs the layers and keeps the
slopes, and `dual_norms` turns them into norms. The backward pass runs the layers again, takes the norms'
gradient back to the slopes and weights, and finishes through the layers.

Where the input is wider than the first layer, the network is "factored": with J = A W1 and the Gram matrix
G = W1 W1ᵀ, ‖J‖² = tr(A G Aᵀ), and no matrix as wide as the input is formed for any sample.
"""

import torch
from torch import Tensor

from tilefuse.kernels import dual_norms, dual_values
from tilefuse.kernels.tiles import matrix


def forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], coefficients: list[Tensor]
) -> tuple[Tensor, Tensor]:
    network, _, hidden = dual_values.forward(x, weights, biases, coefficients, for_backward=False)
    return hidden, dual_norms.forward(network)


def backward(
    grad_hidden: Tensor,
    grad_norms: Tensor,
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    coefficients: list[Tensor],
    needs_x: bool,
) -> list[Tensor]:
    network, layers, _ = dual_values.forward(x, weights, biases, coefficients, for_backward=True)
    grad, norm_grads = matrix(grad_hidden), matrix(grad_norms)
    weight_above = None
    by_layer = []
    for layer, through_norms in zip(
        layers[::-1], dual_norms.backward(network, norm_grads)[::-1], strict=True
    ):
        grad, grad_parameters = dual_values.backward(layer, grad, weight_above, norm_grads, through_norms)
        weight_above = layer.weight
        by_layer.append(grad_parameters)
    by_kind = [gradient for kind in zip(*by_layer[::-1], strict=True) for gradient in kind]
    return [torch.mm(grad.data, weights[0]), *by_kind] if needs_x else by_kind
