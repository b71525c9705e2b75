"""Every op is a well-formed `torch.library` operator, and compiles into one graph."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tilefuse
from tests.support.accuracy import assert_accurate
from tests.support.calls import Launches, arrays, ones_backward, temperatures, tracking, with_gradients
from tilefuse import check

pytestmark = pytest.mark.per_backend


@pytest.fixture(autouse=True)
def _reset_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.only_on("native", "triton", "cuda")
@pytest.mark.above_kernels
def test_opcheck(call):
    with Launches() as launches:
        call.results()
    assert launches.seen
    for operator, arguments in dict(launches.seen).items():
        if "backward" in operator.name():  # the forward operator's check has traced it
            constants = tree_map_only(torch.Tensor, torch.detach, arguments)
            torch.library.opcheck(operator, constants, test_utils=("test_schema", "test_faketensor"))
        else:
            leaves = tree_map_only(
                torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments
            )
            torch.library.opcheck(operator, leaves)


@pytest.mark.only_on("native", "triton", "cuda")
def test_fakes_match_the_kernels_in_half_precision_with_one_gradient(call, device):
    wrt = [name for name in arrays(call) if name in call.differentiable()][-1:]
    with Launches() as launches:
        call.to(device, torch.bfloat16).results(wrt=wrt)
    for operator, arguments in dict(launches.seen).items():
        torch.library.opcheck(
            operator, tree_map_only(torch.Tensor, torch.detach, arguments), test_utils="test_faketensor"
        )


@pytest.mark.above_kernels
def test_one_graph_handles_every_batch_size_and_temperature(target, sample_name):
    op = getattr(tilefuse, check.sample(sample_name).op)
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    # The second step makes what changed dynamic.
    for step, (batch, number) in enumerate([(4, 0.5), (8, 0.4), (10, 0.3)]):
        call = check.sample(sample_name, batch=batch).to(target.device)
        scheduled = [*temperatures(call), *call.arguments.keys() & {"momentum"}]
        call = call.replace(**dict.fromkeys(scheduled, number))
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            torch.testing.assert_close(call.results(compiled), call.results())


@pytest.mark.big
@pytest.mark.unpoisoned
def test_inductor(device):
    calls = [check.sample(name).to(device).tracked() for name in check.SAMPLES]
    leaves = [x for call in calls for x in call.differentiable().values()]

    def everything():
        return [updated(**call.arguments) if call.op == "ema_update_" else call() for call in calls]

    def updated(averages, parameters, momentum):
        # A Call would undo the update from a clone, and Inductor drops that for any operator that mutates.
        averages = [x.clone() for x in averages]
        tilefuse.ema_update_(averages, parameters, momentum)
        return averages

    def results(function):
        outputs = torch.utils._pytree.tree_leaves(function())
        ends = tracking(outputs)
        return outputs, torch.autograd.grad(ends, leaves, [output.detach().cos() for output in ends])

    torch.testing.assert_close(
        results(torch.compile(everything, fullgraph=True)), results(everything), rtol=1e-4, atol=1e-4
    )


@pytest.mark.above_kernels
def test_autocast_inside_a_graph(device):
    call = check.sample("dual_stream").to(device)
    with torch.autocast(device, torch.bfloat16):
        assert_accurate(call, torch.compile(tilefuse.dual_stream, fullgraph=True, backend="aot_eager"))


@pytest.mark.unpoisoned
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.only_on("triton", "cuda")
def test_no_call_synchronises_with_the_gpu(call):
    call = call.tracked()
    step = ones_backward if call.differentiable() else check.Call.__call__
    expected = step(call)  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step(call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)


@with_gradients
@pytest.mark.above_kernels
def test_a_graph_exported_without_gradients_can_be_differentiated(call):
    names = list(call.differentiable())

    class Op(torch.nn.Module):
        def forward(self, tensors):
            return call.map(lambda name, x: tensors.get(name, x))()

    def gradients(module):
        leaves = call.tracked().differentiable()
        return torch.autograd.grad(sum(x.cos().sum() for x in module(leaves)), [leaves[x] for x in names])

    exported = torch.export.export(Op(), (call.differentiable(),)).module()
    torch.testing.assert_close(gradients(exported), gradients(Op()))
