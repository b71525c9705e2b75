"""Every op takes tensors and cotangents of any strides, at any offset, and empty ones."""

import itertools
from functools import partial

import pytest
import torch

from tests.support.accuracy import assert_accurate, assert_same_bits, label
from tests.support.calls import ones_backward, reference_of, with_cotangents, with_gradients
from tests.support.layouts import LAYOUTS, reversed_dimensions
from tilefuse import check


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [*((name, torch.float32) for name in LAYOUTS), ("stepped", torch.bfloat16)],
    ids=label,
)
def test_layouts(call, device, layout, dtype):
    arrange = LAYOUTS[layout]
    call = call.to(device, dtype).map(lambda _, x: arrange(x))
    assert_accurate(call, with_cotangents(call, arrange))


def test_each_tensor_has_its_own_strides(call):
    layouts = itertools.cycle([reversed_dimensions, torch.clone, LAYOUTS["stepped"], LAYOUTS["padded"]])
    assert_accurate(call.map(lambda _, x: next(layouts)(x)))


@pytest.mark.parametrize("dimension", [0, -1])
def test_expanded_tensors(call, dimension):
    """Half of the tensors at a time: with all of them expanded, most gradients are 0."""
    refused = {"ema_update_": "averages", "ibot_loss": "mask", "ibot_head_loss": "mask"}.get(call.op)
    names = [
        name
        for name, x in call.tensors().items()
        if x.ndim and (name, dimension) != ("keep", -1) and name.partition("[")[0] != refused
    ]

    def expand(chosen, name, x):
        return x.narrow(dimension, 1, 1).expand_as(x) if name in chosen else x

    for chosen in filter(None, (names[0::2], names[1::2])):
        assert_accurate(call.map(partial(expand, chosen)), cancelling=8)


@with_gradients
def test_expanded_cotangents(call):
    call = call.tracked()
    torch.testing.assert_close(
        ones_backward(call), ones_backward(call, reference_of(call)), rtol=1e-5, atol=1e-4
    )


@pytest.mark.unpoisoned  # untouched pages cost no memory
@pytest.mark.parametrize("dimension", [0, 1, -1])
def test_offsets_past_2_to_the_31(call, device, dimension):
    """Along three elements or more, the stride fits in 32 bits and its product with an index does not."""
    arena, used = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=device), 0

    def spread(x):
        nonlocal used
        if x.dtype != arena.dtype or x.ndim <= max(dimension, 0) or x.shape[dimension] < 2:
            return x
        strides = list(x.contiguous().stride())
        strides[dimension] = 2**31 // (x.shape[dimension] - 1) + 1
        start, used = used, used + x.numel()
        return arena.as_strided(x.shape, strides, start).data.copy_(x)  # .data: its own version counter

    call = call.to(device, torch.bfloat16).map(lambda _, x: spread(x))
    assert used
    assert_accurate(call, with_cotangents(call, spread))


@pytest.mark.per_backend
def test_results_share_no_memory_with_the_inputs(call):
    call = call.map(lambda _, x: reversed_dimensions(x))
    before = {name: x.clone() for name, x in call.tensors().items()}
    for result in call.results().values():
        result.zero_()
    assert_same_bits(call.tensors(), before)


@pytest.mark.above_kernels
def test_an_empty_batch(target, sample_name):
    call = check.sample(sample_name, batch=0).to(target.device)
    torch.testing.assert_close(call.results(), call.results(reference_of(call)), equal_nan=True)


@pytest.mark.per_backend
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("affinity_readout", "references"),
        ("affinity_readout", "targets"),
        ("affinity_readout", "channels"),
        ("gather_tokens", "kept"),
        ("gather_tokens", "width"),
        ("embed_visible", "kept"),
        ("embed_visible", "width"),
        ("scatter_tokens", "width"),
        ("poly", "width"),
        ("dino_loss", "prototypes"),
        ("dino_head_loss", "prototypes"),
        ("dino_head_loss", "width"),
        ("dino_head_loss", "teacher_width"),
        ("ibot_loss", "prototypes"),
        ("ibot_head_loss", "prototypes"),
        ("ibot_head_loss", "width"),
        ("koleo", "width"),
        ("sinkhorn", "prototypes"),
        ("sinkhorn_center", "prototypes"),
        ("knn", "width"),
        ("propagate_labels", "columns"),
        ("propagate_labels", "channels"),
    ],
)
def test_other_empty_dimensions(device, name, size):
    assert_accurate(check.sample(name, **{size: 0}).to(device))


@with_gradients
@pytest.mark.per_backend
@pytest.mark.parametrize("arrange", [reversed_dimensions, LAYOUTS["stepped"]], ids=["transposed", "stepped"])
def test_saved_tensors_may_come_back_with_other_strides(call, arrange):
    """As they do from hooks that offload or compress them."""
    expected = call.results()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, arrange):
        torch.testing.assert_close(call.results(), expected, rtol=1e-4, atol=1e-5)
