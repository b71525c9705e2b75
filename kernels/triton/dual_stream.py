"""A ChainzRule network's values and its Jacobians' squared norms, and their gradients.

The Jacobians depend on a sample only through the slopes p'(z). So `dual_values` runs the layers and keeps the
slopes, and `dual_jacobians` turns them into norms. The backward pass runs the layers again, takes the norms'
gradient back to the slopes and weights, and finishes through the layers.

Where the input is wider than the first layer, the network is "factored": with J = A W1 and G = W1 W1ᵀ,
‖J‖² = tr(A G Aᵀ), and no matrix as wide as the input is formed for any sample.
"""

import torch
from torch import Tensor

from tilefuse.kernels import dual_jacobians, dual_values


def forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], coefficients: list[Tensor]
) -> tuple[Tensor, Tensor]:
    norm_parts = dual_jacobians.new_norm_parts(len(x), weights)
    layers = dual_values.forward(x, weights, biases, coefficients, norm_parts)
    dual_jacobians.forward(_network(layers), norm_parts)
    # Detached, because autograd forbids changing a custom function's output in place if it is a view.
    norms = norm_parts[..., 0].detach() if norm_parts.shape[2] == 1 else norm_parts.sum(2)
    return layers[-1].hidden, norms


def backward(
    grad_hidden: Tensor,
    grad_norms: Tensor,
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    coefficients: list[Tensor],
    needs_x: bool,
) -> list[Tensor]:
    layers = dual_values.forward(
        x, weights, biases, coefficients, dual_jacobians.new_norm_parts(len(x), weights)
    )
    grad_slopes, through_jacobians = dual_jacobians.backward(_network(layers), grad_norms)
    grad, weight_above = grad_hidden, None
    by_layer = []
    for depth, layer in reversed(list(enumerate(layers))):
        grad, *grad_parameters = dual_values.backward(
            layer, grad, weight_above, grad_norms, grad_slopes[depth], through_jacobians[depth]
        )
        weight_above = layer.weight
        by_layer.append(grad_parameters)
    by_kind = [gradient for kind in zip(*reversed(by_layer), strict=True) for gradient in kind]
    return [torch.mm(grad, weights[0]), *by_kind] if needs_x else by_kind


def _network(layers: list[dual_values.Layer]) -> dual_jacobians.Network:
    weights, slopes = [layer.weight for layer in layers], [layer.slopes for layer in layers]
    return dual_jacobians.Network(weights, slopes, layers[0].gram, start=int(layers[0].row_norms is not None))
