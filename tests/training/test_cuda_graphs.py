"""CUDA graphs, on an emulation that replays a step's operators with the Python values that they had."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.methods import small
from tests.training.toy import run
from tilefuse.training import Recipe
from tilefuse.training.cuda_graphs import WARM_UP_STEPS, GraphedForwardBackward
from tilefuse.training.step import TrainStep
from tilefuse.utils.snapshots import BufferSnapshot, RandomSnapshot

STEPS = WARM_UP_STEPS + 3


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        outputs = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append(
                (operator, args, kwargs or {}, [getattr(x, "data", x) for x in tree_leaves(outputs)])
            )
        return outputs

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operator, args, kwargs, outputs in self.calls:
            for static, new in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(static, torch.Tensor) and static.data_ptr() != new.data_ptr():
                    static.copy_(new)


@contextlib.contextmanager
def emulated(method, error=None):
    @contextlib.contextmanager
    def capture(graph, **_):
        snapshots = BufferSnapshot(method.modules()), RandomSnapshot([])
        capturing = dict.fromkeys(("is_initialized", "is_current_stream_capturing"), lambda: True)
        with graph, mock.patch.multiple(torch.cuda, **capturing):
            yield
        for snapshot in snapshots:  # a real capture runs nothing
            snapshot.restore()
        if error:
            raise error

    streams = {name: mock.MagicMock() for name in ("Stream", "stream", "current_stream")}
    with mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture, **streams):
        Graph.replays = 0
        yield


def train(method, said=None, change=lambda step: None):
    """The losses, last metrics and weights. With a list for its messages, the step is graphed."""
    train_step, losses = TrainStep(method, Recipe(STEPS, 0.01, optimizer="sgd")), []
    if said is not None:
        train_step.forward_backward = GraphedForwardBackward(method, train_step.forward_backward, said.append)
    for step in range(STEPS):
        train_step.begin(step, 0.5 + step / 100)  # past the warm-ups
        change(step)
        losses.append(
            train_step.backward(small.samples_for(method, step), torch.Generator().manual_seed(step))
        )
        train_step.update()
    return losses, method.metrics(), method.state_dict()


@pytest.mark.parametrize("name", small.OPTIONS)
def test_replays_give_the_eager_steps(name):
    expected, method, said = train(small.build(name)), small.build(name), []
    with emulated(method):
        torch.testing.assert_close(train(method, said), expected)
    assert (Graph.replays, said) == (STEPS - WARM_UP_STEPS, [])


def test_a_changed_key_drops_the_graph():
    def cooled(method):
        return lambda step: setattr(method, "temperature", 0.1 if step == STEPS - 1 else 0.3)

    eager, method = small.build("simclr"), small.build("simclr")
    with emulated(method):
        torch.testing.assert_close(train(method, [], cooled(method)), train(eager, None, cooled(eager)))
    assert Graph.replays == STEPS - WARM_UP_STEPS - 1


def test_a_failed_capture_says_one_line_and_loses_no_step():
    expected, method, said = train(small.build("moco")), small.build("moco"), []
    with emulated(method, RuntimeError("operation not permitted\nwhen the stream is capturing")):
        torch.testing.assert_close(train(method, said), expected)
    assert said == ["The CUDA graph failed, so the run goes on without it: operation not permitted"]


def test_a_cpu_says_that_it_has_none(out, capsys):
    assert run(out, steps=1, cuda_graphs=True, quiet=False).steps == 1
    assert "Not using CUDA graphs: they need a CUDA GPU." in capsys.readouterr().out
