"""The launches, flops, bytes and memory of DINO's and iBOT's losses on a GPU."""

import itertools

import pytest
import torch

import tilefuse
from tests.kernels.case import float32_precision
from tilefuse.opinfo.core import empty

pytest.importorskip("triton", reason="Triton is not installed")

from benchmarks.counts.recorder import count

PRECISIONS = {
    "bfloat16": (torch.bfloat16, "ieee"),
    "float16": (torch.float16, "ieee"),
    "tf32": (torch.float32, "tf32"),
    "float32": (torch.float32, "ieee"),
}
DINO, IBOT = (10, 2), (1, 1)


def head_counts(precision, views, batch, prototypes, width, gradients=2):
    dtype, products = PRECISIONS[precision]
    shapes = [(batch, width) if views == IBOT else (x, batch, width) for x in views] + [
        (prototypes, width)
    ] * 2
    tensors = [empty(*shape, dtype=dtype) for shape in shapes] + [empty(prototypes)]
    op = tilefuse.ibot_head_loss if views == IBOT else tilefuse.dino_head_loss
    with float32_precision(products):
        return step_counts(
            lambda: op(*tensors)[0], [x.requires_grad_() for x in tensors[: 2 * gradients : 2]]
        )


def step_counts(loss, leaves):
    return count(lambda: torch.autograd.grad(loss(), leaves) if leaves else loss())


def eager_flops(views, batch, prototypes, width, gradients=2):
    return 2 * prototypes * width * batch * ((1 + gradients) * views[0] + views[1])


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
@pytest.mark.parametrize("views", [DINO, (2, 2), IBOT], ids=str)
def test_flops_are_within_8_sixths_of_eagers(precision, views):
    for batch, width in itertools.product([1, 64, 65, 250, 1024], [8, 200, 256, 2048]):
        sizes = views, batch, 16384, width
        assert 1 <= head_counts(precision, *sizes).flops / eager_flops(*sizes) <= 8 / 6, sizes


@pytest.mark.parametrize("gradients", [0, 1])
def test_gradients_that_are_not_wanted_cost_nothing(gradients):
    sizes = DINO, 256, 65536, 256, gradients
    assert head_counts("bfloat16", *sizes).flops == eager_flops(*sizes)


def test_exact_float32_products_go_to_cublas():
    sizes = DINO, 256, 65536, 256
    counts = head_counts("float32", *sizes)
    assert (counts.triton_flops, counts.flops) == (0, eager_flops(*sizes))


@pytest.mark.parametrize(
    ("precision", "launches", "passes"),
    [("bfloat16", 17, 5), ("float16", 17, 5), ("tf32", 29, 5.5), ("float32", 47, 8.5)],
)
def test_launches_and_bytes_of_dino_head_loss(precision, launches, passes):
    """`passes` counts the bytes in units of all logits. Logits that are stored whole take at least 5.5."""
    counts = head_counts(precision, DINO, 256, 65536, 256)
    assert counts.launches <= launches
    assert counts.bytes <= passes * 12 * 256 * 65536 * PRECISIONS[precision][0].itemsize


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
@pytest.mark.parametrize(("views", "batch"), [(DINO, 256), (DINO, 2048), (IBOT, 16384)], ids=str)
def test_memory_is_within_the_budget_plus_a_few_copies_of_the_inputs(precision, views, batch):
    inputs = 4 * 256 * (65536 + sum(views) * batch)  # in float32
    assert (
        head_counts(precision, views, batch, 65536, 256).peak_bytes <= tilefuse.memory_budget() + 2 * inputs
    )


def test_launches_of_the_losses_from_logits():
    """Each count includes one launch for the loss's grad_output. Three of the last check the mask."""
    student, teacher = (empty(views, 256, 65536, dtype=torch.bfloat16) for views in DINO)
    center, mask = empty(65536), empty(8, 196, dtype=torch.bool)
    patches = student[0].detach().requires_grad_()
    student.requires_grad_()
    assert step_counts(lambda: tilefuse.dino_loss(student, teacher, center), [student]).launches == 4
    assert step_counts(lambda: tilefuse.ibot_loss(patches, teacher[0], center), [patches]).launches == 4
    assert (
        step_counts(lambda: tilefuse.ibot_loss(patches, teacher[0], center, mask), [patches]).launches == 11
    )
