"""The designs of an op that is a softmax over dot products, and what each costs.

| design | going forward | going backward |
| --- | --- | --- |
| registers | the register design | the register design: the scores again for each gradient |
| hybrid | either | the anchors' gradient in registers; it writes a slab, from which cuBLAS makes the other |
| slabs | the slab design | the slab design |
| kept_registers | the slab design, keeping the scores | one launch makes the gradients from the kept scores |
| kept_slabs | the same | the slab design, on the kept scores |
"""

from tilefuse.backends.tuning.designs import Cost, Problem
from tilefuse.kernels.launch import ceil_div
from tilefuse.kernels.registers import widest_result


def costs(problem: Problem, rows: int, columns: int, width: int, gradients: int) -> dict[str, Cost]:
    """For `rows` × `columns` scores, and one or two gradients. The designs that can run are listed."""
    scores, size = rows * columns, problem.itemsize
    product, chunks = 2 * scores * width, ceil_div(width, widest_result(size))
    count = ceil_div(scores * (8 if problem.exact else size), max(problem.budget, 128 * columns * size))
    # Each slab after the first reads and writes the candidates' float32 gradient.
    summing = (gradients - 1) * (count - 1) * columns * width * 8
    slab_bytes = (1 + gradients) * size * scores + summing
    listed = {
        "slabs": Cost(
            count * (1 + gradients + problem.exact),
            (2 + gradients) * product,
            slab_bytes + 16 * scores * problem.exact,
        )
    }
    if 4 * scores <= problem.budget * 3 // 4:  # the slabs take the rest
        parts = ceil_div(size * scores, problem.budget - 4 * scores)
        kept_bytes = (12 if problem.exact else 8) * scores
        listed["kept_slabs"] = Cost(
            parts * (1 + gradients), (1 + gradients) * product, slab_bytes + kept_bytes
        )
    if problem.exact:
        return listed
    if 4 * scores <= problem.budget:
        # A gradient's further blocks of columns find the scores in the L2 cache, at half the cost.
        reads = gradients * (1 + chunks) * 2 * scores
        listed["kept_registers"] = Cost(1, (1 + gradients) * product, 4 * scores + reads)
    if chunks == 1:
        listed["registers"] = Cost(1, (1 + 2 * gradients) * product, 0, needs_timing=gradients == 2)
        if gradients == 2:
            listed["hybrid"] = Cost(3 * count, 4 * product, 2 * size * scores + summing)
    return listed


def keeps(design: str) -> bool:
    return design.startswith("kept")


def best(ranked: tuple[str, ...], kept: bool) -> str:
    """The best design that does, or does not, work on kept scores. The budget may have changed since."""
    for design in ranked:
        if keeps(design) == kept:
            return design
    return "kept_slabs"
