"""Gradient caching under DDP."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import tilefuse
from tests.distributed.ranks import BATCHES, assert_near, only, own_rows, samples


class Towers(nn.Module):
    """One module, of which each view uses one half, and only the loss the temperature."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(5, 6), nn.Tanh()) for _ in range(2))
        self.temperature = nn.Parameter(torch.tensor(0.4))
        self.register_buffer("shift", torch.randn(5))  # DDP broadcasts it

    def forward(self, x, tower):
        return self.towers[tower](x + self.shift)


def cached_steps(splits, separate, options):
    """Each step's gradients, and how many buckets DDP reduced in it."""
    model, reductions, steps = Towers(), [], []
    replicas = [DistributedDataParallel(x, **options) for x in (model.towers if separate else [model])]
    for replica in replicas:
        replica.register_comm_hook(
            None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket)
        )

    def loss(a, b):
        return tilefuse.nt_xent(
            a, b, temperature=0.4 if separate else model.temperature, group=dist.group.WORLD
        )

    for batches in splits:
        model.zero_grad()
        reductions.clear()
        x = samples(sum(batches))[own_rows(batches)]
        inputs = [x[:, view] + model.shift if separate else (x[:, view], view) for view in (0, 1)]
        tilefuse.cached_backward(replicas if separate else replicas[0], inputs, loss, chunk_size=2)
        # Copies, since the next step overwrites a bucket's views.
        grads = [x.grad.clone() for x in (model.towers if separate else model).parameters()]
        steps.append((grads, len(reductions)))
    return steps


@pytest.mark.parametrize(
    ("separate", "options"),
    [
        (False, {}),
        (False, {"find_unused_parameters": True}),
        (False, {"gradient_as_bucket_view": True}),
        (True, {}),
    ],
    ids=["one replica", "unused parameters", "bucket views", "two replicas"],
)
def test_one_reduction_gives_the_whole_batchs_gradients(separate, options, world):
    splits = [batches[world.size] for batches in BATCHES.values()]
    ranks = world.run(cached_steps, splits, separate, options)
    for batches, *steps in zip(splits, *ranks, strict=True):
        model, x = Towers(), samples(sum(batches))
        loss = tilefuse.reference.nt_xent(model(x[:, 0], 0), model(x[:, 1], 1), temperature=model.temperature)
        expected = torch.autograd.grad(loss, list((model.towers if separate else model).parameters()))
        for grads, reductions in steps:
            assert_near(grads, list(expected))
            assert reductions == 1 + separate


def batches_counted(batches):
    model = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6))
    replica, x = DistributedDataParallel(model), samples(sum(batches))[own_rows(batches)]
    for _ in range(2):
        tilefuse.cached_backward(replica, [x[:, 0], x[:, 1]], tilefuse.nt_xent, chunk_size=2)
    return int(model[1].num_batches_tracked)


@only(2)
def test_buffers_are_broadcast_at_the_start_of_a_step_and_updated_once_per_chunk(world):
    # The first rank has 2 chunks a step. The second has 6, and starts its second step from the first's count.
    assert world.run(batches_counted, (2, 6)) == [2 + 2, 2 + 6]
