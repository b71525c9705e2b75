"""DINO's and iBOT's losses from logits: one pass over them forward, and one backward."""

from torch import Tensor

from tilefuse.kernels.distillation import by_sample, cross_entropies, network, reduced, write_gradient
from tilefuse.kernels.launch import Settings, Table, block_size
from tilefuse.kernels.tiles import Scalar

_TILES = Table(Settings(4, 1))
_LONG_TILES = Table(Settings(8, 1))


def forward(
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    student_temperature: Scalar,
    teacher_temperature: Scalar,
    skip_same: bool,
    divisor: int | None,
) -> tuple[Tensor, Tensor]:
    networks = network(student, None, student_temperature), network(teacher, None, teacher_temperature)
    sums, statistics = cross_entropies(*networks, center, skip_same, _LONG_TILES, _tile(len(center), 4096))
    return reduced(sums, divisor), statistics


def backward(
    grad: Tensor,
    student: Tensor,
    teacher: Tensor,
    center: Tensor,
    student_temperature: Scalar,
    teacher_temperature: Scalar,
    statistics: Tensor,
    skip_same: bool,
    divisor: int | None,
) -> Tensor:
    grad = by_sample(grad, student.shape[1], divisor)
    networks = network(student, None, student_temperature), network(teacher, None, teacher_temperature)
    gradient = student.new_empty(student.shape)
    write_gradient(gradient, grad, *networks, center, statistics, skip_same, _TILES, _tile(len(center), 2048))
    return gradient


def _tile(prototypes: int, elements: int) -> dict[str, int]:
    """As long as the rows allow: the threads exchange their peaks and sums once for each row of a tile."""
    stream = block_size(prototypes, elements, least=64)
    return {"ROWS": elements // stream, "STREAM": stream}
