import torch
from torch import Tensor

from tilefuse import _C
from tilefuse.dtypes import promoted
from tilefuse.native.runtime import array, empty, gradient

_FACTOR_OVERHEAD = 2e6  # the cost of the calls that factor W1, in multiply-adds


def _worth_factoring(batch: int, weights: list[Tensor]) -> bool:
    width, inputs = weights[0].shape
    if inputs <= width:
        return False
    saved = batch * (inputs - width) * sum(weight.numel() for weight in weights[1:])
    return saved > 2 * width * width * inputs + _FACTOR_OVERHEAD


def _cholesky_factor(weight: Tensor) -> Tensor:
    """A lower triangular L with L·Lᵀ = W·Wᵀ, in float64.

    The norms depend on W1 through W1·W1ᵀ alone, so L can stand for it, with H1 columns in place of D. This is
    as exact as a float32 QR and several times faster. The shift of the diagonal lies far below float32's
    precision, and lets dependent or zero rows through.
    """
    gram = weight @ weight.T
    gram.diagonal().mul_(1 + 1e-15 * sum(weight.shape)).add_(1e-200)
    return torch.linalg.cholesky_ex(gram).L


def forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], coefficients: list[Tensor]
) -> tuple[Tensor, Tensor]:
    batch = x.shape[0]
    factor = _cholesky_factor(weights[0].double()).float() if _worth_factoring(batch, weights) else None
    hidden = empty((batch, weights[-1].shape[0]), promoted(x, coefficients[-1]))
    norms = empty((batch, len(weights)))
    parameters = list(map(array, weights + biases + coefficients))
    _C.dual_stream_forward(array(x), parameters, array(factor), array(hidden), array(norms))
    return hidden, norms


def backward(
    grad_hidden: Tensor,
    grad_norms: Tensor,
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    coefficients: list[Tensor],
    needs_x: bool,
) -> list[Tensor]:
    parameters = weights + biases + coefficients
    grad_x = gradient(x, needs_x)
    grads = [torch.empty_like(each, memory_format=torch.contiguous_format) for each in parameters]

    def launch(factor: Tensor | None, grad_factor: Tensor | None) -> None:
        _C.dual_stream_backward(
            *map(array, (grad_hidden, grad_norms, x)),
            list(map(array, parameters)),
            array(factor),
            array(grad_x),
            list(map(array, grads)),
            array(grad_factor),
        )

    if _worth_factoring(x.shape[0], weights):
        first = weights[0].double()
        factor = _cholesky_factor(first)
        grads[0], grad_factor = empty(first.shape), empty(factor.shape)
        launch(factor.float(), grad_factor)
        # W1 = L·Qᵀ, where Qᵀ = L⁻¹·W1 has orthonormal rows and can be held constant.
        mixing = torch.linalg.solve_triangular(factor, grad_factor.double(), upper=False, left=False)
        grads[0] = grads[0].add_(mixing @ first).to(weights[0].dtype)
    else:
        launch(None, None)
    return grads if grad_x is None else [grad_x, *grads]
