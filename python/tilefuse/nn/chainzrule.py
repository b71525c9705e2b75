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

    This is `tilefuse.poly(F.linear(x, weight, bias), coefficients)`. The linear part is initialised as
    nn.Linear is. The cubics start near the identity, since a stack of cubics far from it overflows within
    a few layers.

    Paper: Martnishn, 2026, "ChainzRule: Sample-Efficient, Robust Deep Learning Across Tabular, NLP, and
    Vision Tasks".

    Args:
        in_features: the input's width.
        out_features: the output's width.
        bias: whether the linear part has a bias.
        noise: the standard deviation of the normal noise added to the identity's coefficients.
        device: of the parameters.
        dtype: of the parameters.

    Attributes:
        weight: (out_features, in_features).
        bias: (out_features,), or None.
        coefficients: (out_features, 4), the columns c0 to c3.

    Example:
        >>> import torch
        >>> from tilefuse.nn import PolyLayer
        >>> PolyLayer(8, 16)(torch.randn(4, 8)).shape
        torch.Size([4, 16])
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
    """A stack of `PolyLayer`s with an optional linear head: (..., in_features) -> (..., out_features).

    Cubics grow fast, so give it standardised inputs. Train it with the DREG penalty, which `forward`
    returns on request.

    Paper: Martnishn, 2026, "ChainzRule: Sample-Efficient, Robust Deep Learning Across Tabular, NLP, and
    Vision Tasks".

    Args:
        in_features: the input's width.
        hidden_features: the width of each `PolyLayer`, for at least one layer.
        out_features: the head's width. With None there is no head.
        noise: as in `PolyLayer`.
        device: of the parameters.
        dtype: of the parameters.

    Example:
        >>> import torch
        >>> from tilefuse.nn import ChainzRule
        >>> model = ChainzRule(8, [64, 64], 2)
        >>> logits, penalty = model(torch.randn(32, 8), return_penalty=True)
        >>> loss = torch.nn.functional.cross_entropy(logits, torch.randint(2, (32,))) + 3e-3 * penalty
        >>> logits.shape, loss.shape
        (torch.Size([32, 2]), torch.Size([]))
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
        """Returns the output for `x` (..., in_features), or with `return_penalty` (output, penalty).

        The penalty is DREG's, not yet multiplied by its strength: the layers' squared Jacobian norms, summed
        over the layers and averaged over the samples. Without it no Jacobian is computed.
        """
        if return_penalty:
            output, norms = self.with_norms(x)
            return output, norms.sum(-1).mean()
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    def with_norms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output, and the squared norm of each layer's input Jacobian, (..., layers)."""
        weights, biases, coefficients = (
            [getattr(layer, name) for layer in self.layers] for name in ("weight", "bias", "coefficients")
        )
        hidden, norms = dual_stream(x.reshape(-1, x.shape[-1]), weights, biases, coefficients)
        samples = x.shape[:-1]
        return self.head(hidden.view(*samples, hidden.shape[1])), norms.view(*samples, norms.shape[1])
