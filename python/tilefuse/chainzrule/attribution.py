"""Integrated gradients (Sundararajan et al., 2017) of an estimator's network."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_MAX_NODES = 64
_BATCH_SIZE = 1024


def integrated_gradients(network: Any, rows: Tensor, baseline: Tensor, readout: Tensor) -> Tensor:
    """Splits each row's `readout · (hidden(row) - hidden(baseline))` among the inputs.

    Along a straight line, L layers of cubics are a polynomial of degree 3^L, whose derivative Gauss-Legendre
    quadrature integrates exactly. A clamp on the way breaks that. Such a row gets more nodes, and what is
    still missing is spread over its inputs by their size, so that the sum always holds.

    Args:
        network: Has `hidden`, which maps (B, D) to the last layer's activations (B, H).
        rows: (N, D).
        baseline: (D,).
        readout: (H,), or (N, H) for each row's own.

    Returns:
        (N, D), in float64.
    """
    nodes = min((3 ** len(network.layers) + 1) // 2, _MAX_NODES)
    results = []
    with torch.inference_mode(False), torch.no_grad():
        start, readouts = baseline.double().clone(), readout.expand(len(rows), -1).clone()
        for x, weights in zip(rows.split(_BATCH_SIZE), readouts.split(_BATCH_SIZE), strict=True):
            ends = x.double().clone()
            totals = ((network.hidden(ends) - network.hidden(start[None])) * weights).sum(1)
            found = _integrate(network, ends, start, weights, nodes)
            if (off := (found.sum(1) - totals).abs() > 1e-9 * found.abs().sum(1)).any():
                found[off] = _integrate(network, ends[off], start, weights[off], _MAX_NODES)
            sizes = found.abs().where(found.any(1, keepdim=True), (ends - start).abs())
            results.append(found + (totals - found.sum(1))[:, None] * _shares(sizes))
    return torch.cat(results)


def _integrate(network: Any, rows: Tensor, baseline: Tensor, readout: Tensor, nodes: int) -> Tensor:
    mean_gradient = torch.zeros_like(rows)
    for node, weight in zip(*np.polynomial.legendre.leggauss(nodes), strict=True):  # on [-1, 1]
        with torch.enable_grad():
            x = baseline.lerp(rows, (node + 1) / 2).requires_grad_()
            (gradient,) = torch.autograd.grad(network.hidden(x), x, readout)
        mean_gradient += gradient * (weight / 2)
    return mean_gradient * (rows - baseline)


def _shares(sizes: Tensor) -> Tensor:
    return (sizes / sizes.sum(1, keepdim=True)).nan_to_num()
