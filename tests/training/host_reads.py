"""A step across ranks reads no value from the device. Meta tensors, which have none, stand in for a GPU's.

The ranks of test_ranks.py run it.
"""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.methods import small
from tilefuse.methods import DINOv2
from tilefuse.training import Recipe
from tilefuse.training.step import TrainStep
from tilefuse.utils.distributed import gather_rows


def without_meta(collective):
    """Gloo carries the CPU tensors, as it does beside NCCL. Meta tensors have nothing to send."""

    def call(*arguments, **options):
        if not arguments[-1].is_meta:
            collective(*arguments, **options)

    return call


def step_on_meta(name, counts):
    method = small.build(name)
    views = method.views(small.batch(count=counts[dist.get_rank()]), torch.Generator())
    step = TrainStep(method.to("meta"), Recipe(5, 0.01, max_gradient_norm=1.0, optimizer="sgd"))
    step.begin(0, 0.0)
    options = {"from_views": True} if isinstance(method, DINOv2) else {}  # as `backward` passes it
    method(*(x.to("meta") for x in views), **options).backward()
    assert step.clip().is_meta
    step.update()


def check():
    collectives = {name: without_meta(getattr(dist, name)) for name in ("all_gather", "all_reduce")}
    with mock.patch.multiple(dist, **collectives):
        for name, counts in {"simclr": (4, 4), "moco": (5, 4), "dino": (2, 3), "dinov2": (3, 2)}.items():
            step_on_meta(name, counts)

        # A group with no back end for the CPU must send the counts through the device.
        nccl_alone = mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl")
        with nccl_alone, pytest.raises(NotImplementedError, match="meta tensor"):
            gather_rows(torch.empty(2, 3, device="meta"), dist.group.WORLD)
