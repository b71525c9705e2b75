"""Times VICRegLoss and BarlowTwinsLoss beside lightly's, eager and compiled.

python -m benchmarks.decorrelation > benchmarks/results/decorrelation.md
"""

import lightly.loss
import torch

import tilefuse
from tilefuse.bench import markdown, report, run_case
from tilefuse.opinfo.core import Case, Peer, Target, formula_peers

BATCH, WIDTH = 256, 8192


def plain_vicreg(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """lightly's formula without its boolean index, which does not compile into one graph."""
    loss = 25 * (a - b).square().mean()
    for z in (a, b):
        z = z - z.mean(0)
        variances = z.square().sum(0) / (len(z) - 1)
        covariances = (z.T @ z).square().sum() / (len(z) - 1) ** 2 - variances.square().sum()
        loss = loss + 12.5 * (1 - (variances + 1e-4).sqrt()).relu().mean() + covariances / z.shape[1]
    return loss


def plain_barlow_twins(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b = (torch.nn.functional.batch_norm(z, None, None, training=True) for z in (a, b))
    diagonal = (a * b).mean(0)
    off_diagonal = (a.T @ b).square().sum() / len(a) ** 2 - diagonal.square().sum()
    return (diagonal - 1).square().sum() + 5e-3 * off_diagonal


def case(name: str, plain) -> Case:
    return Case(
        name,
        f"B={BATCH} D={WIDTH}",
        "cpu",
        lambda inputs: tuple(inputs.normal(BATCH, WIDTH, grad=True) for _ in range(2)),
        getattr(tilefuse.nn, name)(),
        [*formula_peers(plain), Peer("lightly", lambda *_: getattr(lightly.loss, name)())],
        flops=12 * BATCH**2 * WIDTH,
        target=Target(ratio=10),
    )


if __name__ == "__main__":
    cases = case("VICRegLoss", plain_vicreg), case("BarlowTwinsLoss", plain_barlow_twins)
    print(markdown(report([run_case(x, torch.device("cpu"), seconds=3) for x in cases])))
