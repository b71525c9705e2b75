"""The `world` fixture: 2 or 3 gloo processes on loopback, which are started once and reused by every test."""

import pytest
import torch.distributed as dist

from tests.distributed.ranks import World


@pytest.fixture(scope="package")
def _worlds():
    started = {}
    yield started
    for world in started.values():
        world.close()


@pytest.fixture(params=[2, 3], ids="{}-ranks".format)
def world(request, _worlds, tmp_path):
    if not dist.is_available() or not dist.is_gloo_available():
        pytest.skip("needs torch.distributed with gloo")
    size = request.param
    if size not in _worlds or _worlds[size].closed:
        _worlds[size] = World(size, tmp_path / "rendezvous")
    return _worlds[size]
