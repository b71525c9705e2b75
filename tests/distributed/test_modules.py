"""The modules on several ranks: one loss, one gradient, one centre and one queue."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tilefuse
from tests.distributed.ranks import BATCHES, assert_near, only, own_rows, samples
from tests.support.accuracy import assert_same_bits

CENTRED = {"output_dim": 5, "teacher_temp": 0.6, "student_temp": 0.8}


def on_patches(method, z, x, *weights):
    mask = x[..., 0] > 0.3
    return method(x[mask], z[mask], *weights, mask)


def clip(**options):
    return lambda: tilefuse.nn.ClipLoss(**options, **rank_and_world_size())


def rank_and_world_size():
    return {"rank": dist.get_rank(), "world_size": dist.get_world_size()} if dist.is_initialized() else {}


def on_pairs(model, z, x):
    return model.criterion(z[:, 0], z[:, 1])


def on_scaled_pairs(model, z, x):
    return model.criterion(z[:, 0], z[:, 1], model.scale.exp(), model.bias)


# How to build each criterion, and how to call it on features and samples (B, 4, 5).
USES = {
    "simclr": (lambda: tilefuse.nn.NTXentLoss(gather_distributed=True), on_pairs),
    "moco": (lambda: tilefuse.nn.NTXentLoss(0.5, (7, 5), gather_distributed=True), on_pairs),
    "moco-any-width": (lambda: tilefuse.nn.NTXentLoss(0.5, 7, gather_distributed=True), on_pairs),
    "dino": (
        lambda: tilefuse.nn.DINOLoss(**CENTRED),
        lambda m, z, x: m.criterion(x.unbind(1)[:2], z.unbind(1)),
    ),
    "dino-head": (
        lambda: tilefuse.nn.DINOLoss(**CENTRED),
        lambda m, z, x: m.criterion.from_features(x.unbind(1)[:2], z.unbind(1), m.teacher, m.encoder.weight),
    ),
    "ibot": (lambda: tilefuse.nn.IBOTPatchLoss(**CENTRED), lambda m, z, x: on_patches(m.criterion, z, x)),
    "ibot-head": (
        lambda: tilefuse.nn.IBOTPatchLoss(**CENTRED),
        lambda m, z, x: on_patches(m.criterion.from_features, z, x, m.teacher, m.encoder.weight),
    ),
    "clip-sigmoid-local": (lambda: tilefuse.nn.SigLipLoss(**rank_and_world_size()), on_scaled_pairs),
    "clip-sigmoid-local-wide-scale": (
        lambda: tilefuse.nn.SigLipLoss(**rank_and_world_size()),
        on_scaled_pairs,
    ),
    "supcon": (
        lambda: tilefuse.nn.SupConLoss(group=dist.group.WORLD if dist.is_initialized() else None),
        lambda m, z, x: m.criterion(z[:, 0], x[:, 0, 0].round()),
    ),
    "clip": (clip(), on_scaled_pairs),
    "clip-local": (clip(local_loss=True, gather_with_grad=True), on_scaled_pairs),
    "clip-wide-scale": (clip(), on_scaled_pairs),
    "clip-local-wide-scale": (clip(local_loss=True), on_scaled_pairs),
}


class Model(nn.Module):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.encoder, self.teacher = name, nn.Linear(5, 5), torch.randn(5, 5)
        if name.startswith("clip"):
            self.scale, self.bias = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.tensor(-1.0))
        # Each rank draws a different bank. Inside a list, DDP does not broadcast it.
        torch.manual_seed(rank_and_world_size().get("rank", 0))
        self.criteria = [USES[name][0]()]

    @property
    def criterion(self):
        return self.criteria[0]

    def forward(self, x, global_batch_size):
        if "wide-scale" in self.name:  # one for each column
            scale = (
                self.scale * torch.linspace(1, 2, global_batch_size)
                if "local" in self.name
                else self.scale.expand(global_batch_size)
            )
            return self.criterion(*self.encoder(x).unbind(1)[:2], scale, self.bias)
        return USES[self.name][1](self, self.encoder(x), x)


def train(name, splits):
    """Each step's loss, gradients and state: on this rank's rows, or with no ranks on the whole batch."""
    model, steps = Model(name), []
    replica = DistributedDataParallel(model) if dist.is_initialized() else model
    for batches in splits:
        rows = own_rows(batches) if dist.is_initialized() else slice(None)
        model.zero_grad()
        loss = replica(samples(sum(batches))[rows], sum(batches))
        loss.backward()
        state = {key: x.clone() for key, x in model.criterion.state_dict().items()}
        steps.append((loss.detach(), [x.grad for x in model.parameters()], state))
    return steps


@pytest.mark.parametrize("name", USES)
def test_the_ranks_train_as_one_process_would(name, world, unforced):
    splits = [batches[world.size] for batches in BATCHES.values()]
    ranks = world.run(train, name, splits)
    for (loss, grads, state), *steps in zip(train(name, splits), *ranks, strict=True):
        losses = torch.stack([own for own, _, _ in steps])
        assert_near(losses.mean(), loss)
        if name.startswith("clip") and "local" not in name:
            assert_near(losses, loss.expand(world.size))
        for _, own_grads, own_state in steps:
            assert_near((own_grads, own_state), (grads, state))
            assert_same_bits(own_state, steps[0][2])


def unshared_loss():
    return tilefuse.nn.NTXentLoss()(*samples(4)[own_rows((2, 2))].unbind(1)[:2])


@only(2)
def test_without_gather_distributed_each_rank_keeps_its_negatives(world, unforced):
    expected = [tilefuse.nt_xent(*part.unbind(1)[:2]) for part in samples(4).chunk(2)]
    assert_close(world.run(unshared_loss), expected)


def subgroup_states():
    pair, single = dist.new_group([0, 2]), dist.new_group([1])
    group, rank = single if dist.get_rank() == 1 else pair, dist.get_rank()
    rows = torch.full((1, 2), rank + 1.0)
    queue, dino = (
        tilefuse.nn.Queue(2, 2, group=group),
        tilefuse.nn.DINOLoss(2, center_momentum=0, group=group),
    )
    ibot = tilefuse.nn.IBOTPatchLoss(2, center_momentum=0, group=group)
    queue.enqueue(rows.square())
    dino([rows.square()], [rows, rows])
    ibot(rows.square(), rows, torch.ones(1, 1, dtype=torch.bool))
    logits = tilefuse.nn.ClipLoss(local_loss=True, group=group).get_logits(rows, rows, 1.0)[0]
    return [
        x.tolist() for x in (queue.oldest_first()[-1, 0], dino.center.max(), ibot.center.value.max(), logits)
    ]


@only(3)
def test_a_subgroup_has_its_own_state(world):
    assert world.run(subgroup_states) == [[9, 5, 5, [[2, 6]]], [4, 4, 4, [[8]]], [9, 5, 5, [[6, 18]]]]
