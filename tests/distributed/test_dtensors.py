"""An op works on DTensors, or refuses them by name."""

import functools
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import tilefuse
from tests.distributed.ranks import only
from tests.support.calls import changed, each_sample, temperatures
from tilefuse import check


@functools.cache
def mesh():
    return DeviceMesh.from_group(dist.group.WORLD, "cpu")


def sharded(x, dimension=0):
    return distribute_tensor(x, mesh(), [Shard(dimension) if x.ndim else Replicate()], src_data_rank=None)


def each_argument_sharded(sample_name):
    call = check.sample(sample_name)
    call = call.replace(**{name: torch.as_tensor(call.arguments[name]) for name in temperatures(call)})
    for name in call.tensors():
        with pytest.raises(TypeError, match=rf"{re.escape(name)} .*is a DTensor"):
            changed(call, name, sharded)()


@only(2)
@each_sample
def test_a_dtensor_among_the_arguments_is_refused_by_name(sample_name, world):
    world.run(each_argument_sharded, sample_name)


def sharded_ema(backend):
    torch.manual_seed(0)
    shapes = [(5, 3), (1, 4), ()]  # uneven shards, an empty shard, and a replica
    averages, parameters = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    expected = [x.lerp(y, 0.25) for x, y in zip(averages, parameters, strict=True)]
    averages, parameters = ([torch.nn.Parameter(sharded(x)) for x in xs] for xs in (averages, parameters))
    version = averages[0]._version
    with tilefuse.backend(backend):
        tilefuse.ema_update_(averages, parameters, 0.75)
    assert averages[0]._version > version

    square, partial = torch.ones(2, 2), DTensor.from_local(torch.ones(2), mesh(), [Partial("max")])
    for average, parameter in [(sharded(square), sharded(square, 1)), (partial, partial)]:
        with pytest.raises(ValueError, match=r"DTensors averages\[1\] and parameters\[1\] must have one"):
            tilefuse.ema_update_([averages[0], average], [parameters[0], parameter], 0.75)
    assert_close([x.full_tensor() for x in averages], expected)


@only(2)
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_ema_updates_the_shards_of_dtensors_that_are_sharded_alike(backend, world):
    world.run(sharded_ema, backend)
