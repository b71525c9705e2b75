"""Linear probe: logistic regression on frozen, standardised features, solved to convergence."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilefuse.evaluation.protocol import Hyperparameters, Problem, Protocol, top_k_classes, validation_score
from tilefuse.evaluation.splits import Split

PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6)
_PATIENCE = 3  # stop after this many weaker penalties bring no gain
_MAX_WIDTH = 8192  # the eigendecomposition of the covariance costs O(D^3)
_MAX_CPU_SIZE = 3e11  # N × D × classes: over a TFLOP per L-BFGS step, for some hundred steps
_CHUNK_SIZE = 16384  # rows per chunk, to bound the logits


class Linear(Protocol):
    default: ClassVar[Hyperparameters] = {"penalty": 0.1}
    min_validation_size = 2000

    def __init__(self, encoder: nn.Module, problem: Problem) -> None:
        super().__init__(encoder, problem)
        self.bank, self.queries = problem.features(encoder)

    @staticmethod
    def check_size(count: int, width: int, classes: int, device: torch.device) -> None:
        Protocol.check_size(count, width, classes, device)
        if width > _MAX_WIDTH:
            raise ValueError(f"the linear probe takes up to {_MAX_WIDTH} features; the encoder gives {width}")
        if device.type == "cpu" and count * width * classes > _MAX_CPU_SIZE:
            raise ValueError(
                f"on the CPU, the linear probe takes images × features × classes up to {_MAX_CPU_SIZE:.0e}; "
                f"got {count:,} × {width} × {classes}. Use --device cuda or a smaller --fraction"
            )

    def tune(self, splits: list[Split]) -> Hyperparameters:
        probes = [(self._probe(train), self.bank[val]) for train, val in splits]
        targets = self.problem.labels[torch.cat([val for _, val in splits])]
        scores: dict[float, tuple[int, float]] = {}
        for tried, penalty in enumerate(PENALTIES):
            scores[penalty] = validation_score(
                torch.cat([probe.fit(penalty)(val) for probe, val in probes]), targets
            )
            best = max(scores, key=scores.__getitem__)
            if tried - PENALTIES.index(best) == _PATIENCE:
                break
        return {"penalty": best}

    def predict(self, rows: Tensor, hyperparameters: Hyperparameters) -> Tensor:
        probe = self._probe(rows).fit(hyperparameters["penalty"])
        return torch.cat([top_k_classes(probe(chunk)) for chunk in self.queries.split(_CHUNK_SIZE)])

    def _probe(self, rows: Tensor) -> "Probe":
        device = self.problem.device
        return Probe(self.bank[rows].to(device), self.problem.labels[rows].to(device), self.problem.classes)


class Probe:
    """Minimises mean cross-entropy + penalty / 2 * |W|^2. Standardises `features` (N, D) in place."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        std, self.mean = torch.std_mean(features, 0, correction=0)
        # Floor the std: a feature that is nearly constant here could otherwise dominate on other data.
        self.std = std.clamp(min=0.1 * std[std > 0].median().nan_to_num(1.0))
        self.features, self.labels = features.sub_(self.mean).div_(self.std), labels
        self.variances, self.axes = _principal_axes(features)
        self.weight = features.new_zeros(self.axes.shape[1], classes)  # in the basis of the principal axes
        self.bias = features.new_zeros(classes)

    def __call__(self, features: Tensor) -> Tensor:
        standardised = (features.to(self.mean.device) - self.mean) / self.std
        return torch.addmm(self.bias, standardised, self.axes @ self.weight)

    def fit(self, penalty: float) -> "Probe":
        """Runs L-BFGS, warm-started from the last solution, so that a path of penalties is cheap."""
        # Precondition: rescale the variables to about equal curvature, which saves most iterations.
        curvature = 0.5 / len(self.bias)
        scale = (curvature * self.variances + penalty).rsqrt()[:, None]
        weight, bias = self.weight / scale, self.bias * curvature**0.5
        optimizer = torch.optim.LBFGS(
            [weight, bias],
            max_iter=300,
            tolerance_grad=1e-4,
            tolerance_change=1e-6,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            self.weight, self.bias = weight * scale, bias / curvature**0.5
            loss, grad_weight, grad_bias = self._cross_entropy(self.axes @ self.weight)
            weight.grad = (self.axes.T @ grad_weight + penalty * self.weight) * scale
            bias.grad = grad_bias / curvature**0.5
            return loss + penalty / 2 * self.weight.square().sum()

        optimizer.step(objective)
        self.weight, self.bias = weight * scale, bias / curvature**0.5
        return self

    def _cross_entropy(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean cross-entropy, and its gradients for the weight (D, classes) and the bias."""
        loss, grad_weight, grad_bias = (
            weight.new_zeros(()),
            torch.zeros_like(weight),
            torch.zeros_like(self.bias),
        )
        for features, labels in zip(
            self.features.split(_CHUNK_SIZE), self.labels.split(_CHUNK_SIZE), strict=True
        ):
            log_probs = torch.addmm(self.bias, features, weight).log_softmax(1)
            loss += F.nll_loss(log_probs, labels, reduction="sum")
            grad_logits = log_probs.exp_()
            grad_logits[torch.arange(len(labels), device=labels.device), labels] -= 1
            grad_weight += (grad_logits.T @ features).T
            grad_bias += grad_logits.sum(0)
        count = len(self.labels)
        return loss / count, grad_weight / count, grad_bias / count


def _principal_axes(features: Tensor) -> tuple[Tensor, Tensor]:
    """The variances (R,) and axes (D, R), R = min(N, D). The optimal weights lie in the rows' span."""
    count, width = features.shape
    if 2 * count < width:  # a thin SVD is then far cheaper than the O(D^3) eigendecomposition
        axes, singular_values, _ = torch.linalg.svd(features.T, full_matrices=False)
        return singular_values.square() / count, axes
    variances, axes = torch.linalg.eigh(features.T @ features / count)
    return variances[-count:].clamp(min=0), axes[:, -count:]
