"""Helpers to inspect and modify a `tilefuse.check.Call`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tilefuse
from tilefuse import check

WITH_GRADIENTS = [name for name in check.SAMPLES if check.sample(name).differentiable()]

each_sample = pytest.mark.parametrize("sample_name", check.SAMPLES)
with_gradients = pytest.mark.samples(*WITH_GRADIENTS)  # narrows the `call` fixture


def reference_of(call):
    return getattr(tilefuse.reference, call.op)


def arrays(call):
    """The names of the floating-point tensors, excluding scalars."""
    return [name for name, x in call.floats().items() if x.ndim]


def temperatures(call):
    """The names of the temperatures."""
    return [name for name in call.arguments if name.endswith("temperature")]


def tracking(tensors):
    """Those that require grad."""
    return [x for x in tensors if x.requires_grad]


def changed(call, name, change):
    """The call with `change(tensor)` for the tensor of this name."""
    return call.map(lambda other, x: change(x) if other == name else x)


def with_cotangents(call, change):
    """The call's op, with `change` applied to each grad_output of its backward pass."""

    def function(**arguments):
        outputs = call.replace(**arguments)()
        for output in tracking(outputs):
            output.register_hook(change)
        return outputs

    return function


def ones_backward(call, function=None, **options):
    """The gradients of the outputs' sum, whose grad_outputs have strides of 0."""
    leaves = tracking(call.floats().values())
    return torch.autograd.grad(sum(output.sum() for output in call(function)), leaves, **options)


class Launches(TorchDispatchMode):
    """Records the operator and the arguments of each `torch.ops.tilefuse` call."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "tilefuse":
            self.seen.append((operator, arguments))
        return operator(*arguments, **keywords or {})

    @property
    def backends(self):
        return [arguments[-1] for _, arguments in self.seen]


def saved_bytes(call):
    """How much the call's graph keeps for the backward pass, beyond its inputs."""
    call, storages = call.tracked(), {}

    def record(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(record, lambda x: x):
        call()
    inputs = {x.untyped_storage().data_ptr() for x in call.tensors().values()}
    return sum(size for address, size in storages.items() if address not in inputs)
