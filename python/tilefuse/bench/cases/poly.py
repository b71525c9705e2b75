from torch import Tensor

import tilefuse
from tilefuse.bench.case import Case, Suite
from tilefuse.bench.peers import pytorch


def eager(z: Tensor, coefficients: Tensor) -> Tensor:
    c0, c1, c2, c3 = coefficients.T.contiguous()  # strided rows would not vectorise
    return c0.addcmul(z, c1.addcmul(z, c2.addcmul(z, c3)))


def case(suite: Suite, batch: int, width: int) -> Case:
    return Case(
        "poly",
        f"B={batch} H={width}",
        suite,
        lambda draw: (draw.normal(batch, width, grad=True), draw.normal(width, 4, grad=True)),
        tilefuse.poly,
        pytorch(eager),
        # Forward reads z and writes the output. Backward reads z and the cotangent, and writes the gradient.
        traffic=5 * batch * width,
    )


CASES = [case("quick", 1024, 512), case("cpu", 4096, 1024), case("cuda", 131072, 1024)]
