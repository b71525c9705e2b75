"""Two ranks under DDP get the gradients that one process gets on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import BatchNorm1d, BatchNorm2d
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.ranks import World, assert_near
from tests.methods import small
from tilefuse.methods.pretext import Pretext

# No BatchNorm, as its statistics are per rank. MoCo keeps it, because its groups are defined globally.
_PLAIN = {"encoder": "vit", "head_batch_norm": False}
CASES = {
    "simclr": ("simclr", {"encoder": "vit", "head": "linear"}),
    "simclr in chunks": ("simclr", {"encoder": "vit", "head": "linear", "chunk_size": 6}),
    "moco, one group per rank": ("moco", {}),
    "moco, two groups per rank": ("moco", {"batch_norm_groups": 4, "image_size": 32}),
    "mae": ("mae", {}),
    "dino": ("dino", _PLAIN),
    "dinov2": ("dinov2", _PLAIN),
    "context": ("context", {}),
    "colorization": ("colorization", {}),
    "inpainting": ("inpainting", {"adversarial_weight": 0.5}),
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    if not dist.is_available() or not dist.is_gloo_available():
        pytest.skip("needs torch.distributed with gloo")
    world = World(2, tmp_path_factory.mktemp("ranks") / "rendezvous")
    yield world
    world.close()


def second_gradients(name, options):
    """The second step is where DDP reports unused parameters, and where the queue or centre matters."""
    method = replica = small.build(name, **options).double()  # large gradients cancel in the heads
    if isinstance(method, Pretext):  # their heads have BatchNorm, so freeze its statistics
        method.apply(lambda x: x.eval() if isinstance(x, BatchNorm1d | BatchNorm2d) else None)
    if dist.is_initialized():
        replica = DistributedDataParallel(method)
    for step in range(2):
        views = method.views(small.batch(step), torch.Generator().manual_seed(step))
        views = [x.double() if x.is_floating_point() else x for x in views]
        if dist.is_initialized():
            views = [x.unflatten(0, (-1, 2, 4))[:, dist.get_rank()].flatten(0, 1) for x in views]
        method.zero_grad()
        method.before_step(step / 2)
        method.backward(replica, views, None)
        if name == "dino":  # it moves the centre
            method.after_step()
    return small.gradients(method)


@pytest.mark.parametrize("case", CASES)
def test_ddp_gradients_match_a_single_process(case, world):
    expected = second_gradients(*CASES[case])
    for gradients in world.run(second_gradients, *CASES[case]):
        assert_near(gradients, expected)
