"""Networks whose activations are learnable cubics."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.ops.dual_stream import dual_stream
from tilefuse.ops.poly import poly
from tilefuse.utils.checks import check_integer


class PolyLayer(nn.Module):
    """A linear layer, then a learnable cubic for each neuron: (..., in_features) -> (..., out_features).

    The linear part starts as nn.Linear does. The cubics start at the identity plus normal noise of
    deviation `noise`, since a stack of cubics far from it overflows within a few layers.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        noise: float = 0.01,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_integer("in_features", in_features, least=1)
        check_integer("out_features", out_features, least=1)
        self.in_features, self.out_features, self.noise = in_features, out_features, noise
        self.weight = nn.Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(out_features)) if bias else None
        self.coefficients = nn.Parameter(self.weight.new_empty(out_features, 4))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_features)
        self.weight.uniform_(-bound, bound)
        if self.bias is not None:
            self.bias.uniform_(-bound, bound)
        self.coefficients.normal_(0, self.noise)[:, 1] += 1

    def forward(self, x: Tensor) -> Tensor:
        return poly(F.linear(x, self.weight, self.bias), self.coefficients)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )


class ChainzRule(nn.Module):
    """PolyLayers of the given widths, then a linear head of `out_features`, if that is not None.

    >>> model = ChainzRule(8, [64, 64], 2)
    >>> logits, penalty = model(torch.randn(32, 8), return_penalty=True)
    >>> loss = F.cross_entropy(logits, torch.zeros(32).long()) + 3e-3 * penalty

    Cubics grow fast, so give it standardised inputs.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: Sequence[int],
        out_features: int | None = None,
        *,
        noise: float = 0.01,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(hidden_features, Sequence) or not hidden_features:
            raise ValueError(f"hidden_features must list a width for each layer; got {hidden_features!r}")
        self.layers = nn.ModuleList(
            PolyLayer(inputs, width, noise=noise, device=device, dtype=dtype)
            for inputs, width in itertools.pairwise([in_features, *hidden_features])
        )
        self.head: nn.Module = nn.Identity()
        if out_features is not None:
            self.head = nn.Linear(hidden_features[-1], out_features, device=device, dtype=dtype)

    def forward(self, x: Tensor, return_penalty: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """The output for `x` (..., in_features). With `return_penalty`, also DREG before its strength.

        The penalty is the mean over samples of the layers' summed squared Jacobian norms. Without it the
        Jacobian stream does not run.
        """
        if return_penalty:
            output, norms = self.with_norms(x)
            return output, norms.sum(-1).mean()
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    def with_norms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each sample's squared Jacobian norm at each layer: (..., layers)."""
        weights, biases, coefficients = (
            [getattr(layer, name) for layer in self.layers] for name in ("weight", "bias", "coefficients")
        )
        hidden, norms = dual_stream(x.reshape(-1, x.shape[-1]), weights, biases, coefficients)
        samples = x.shape[:-1]
        return self.head(hidden.view(*samples, hidden.shape[1])), norms.view(*samples, norms.shape[1])
