"""LARS in a fixed number of multi-tensor operators."""

from typing import Any

import torch
from torch import Tensor

from tilefuse.utils.private_apis import foreach_add_, foreach_addcmul_, foreach_mul_, foreach_norm

TRUST_COEFFICIENT, EPSILON = 1e-3, 1e-8
_ROW = 1024  # elements; see `_Broadcaster`


class LARS(torch.optim.Optimizer):
    """You et al., 2017, "Large Batch Training of Convolutional Networks". The update and state are timm's.

    velocity = momentum · velocity + trust · (g + weight_decay · w), and then w -= lr · velocity. In a group
    with `adapt`, trust = 0.001 |w| / (|g| + weight_decay · |w|), or 1 where either norm is 0. Elsewhere it
    is 1. The weight decay is added to the gradients in place.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": 0.0, "adapt": False})
        self.gradient_norms: dict[Tensor, Tensor] = {}  # by parameter, if known; the next step uses them up
        self._broadcasters: dict[int, _Broadcaster] = {}  # by group

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for index, group in enumerate(self.param_groups):
            if not (weights := [x for x in group["params"] if x.grad is not None]):
                continue
            gradients, velocities = [x.grad for x in weights], list(map(self._velocity, weights))
            trust = self._trust_ratios(index, weights, group["weight_decay"]) if group["adapt"] else None
            if group["weight_decay"]:
                foreach_add_(gradients, weights, alpha=group["weight_decay"])
            foreach_mul_(velocities, group["momentum"])
            if trust is None:
                foreach_add_(velocities, gradients)
            else:
                foreach_addcmul_(velocities, gradients, trust)
            foreach_add_(weights, velocities, alpha=-group["lr"])
        self.gradient_norms = {}

    def _velocity(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return state["momentum_buffer"]

    def _trust_ratios(self, index: int, weights: list[Any], weight_decay: float) -> list[Tensor]:
        known = self.gradient_norms
        norms = [known[x] for x in weights] if known else foreach_norm([x.grad for x in weights])
        w, g = torch.stack([*foreach_norm(weights), *norms]).view(2, -1)
        ratios = TRUST_COEFFICIENT * w / (g.add(w, alpha=weight_decay) + EPSILON)
        ratios.masked_fill_(torch.minimum(w, g) == 0, 1.0)
        if index not in self._broadcasters or self._broadcasters[index].ids != list(map(id, weights)):
            self._broadcasters[index] = _Broadcaster(weights)
        return self._broadcasters[index](ratios)


class _Broadcaster:
    """Expands a number for each tensor to that tensor's shape and strides, in two launches.

    On a GPU, multi-tensor operators launch once for each tensor unless all their operands are laid out alike.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self.ids = list(map(id, tensors))
        rows = torch.tensor([-(-x.numel() // _ROW) for x in tensors], device="cpu")
        self.owners = torch.repeat_interleave(rows).to(tensors[0].device)  # each row's tensor
        self.buffer = tensors[0].new_empty(len(self.owners), _ROW)
        offsets = (_ROW * (rows.cumsum(0) - rows)).tolist()
        self.views = [
            self.buffer.as_strided(x.shape, torch.empty_like(x, device="meta").stride(), offset)
            for x, offset in zip(tensors, offsets, strict=True)
        ]

    def __call__(self, numbers: Tensor) -> list[Tensor]:
        self.buffer.copy_(numbers[self.owners, None])
        return self.views
