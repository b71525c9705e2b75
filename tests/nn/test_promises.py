"""What holds for every loss module: saving, other dtypes, evaluation, compiling."""

import copy
import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import tilefuse
from tests.nn.steps import CASES, assert_near, each_case, results, state
from tests.support.accuracy import assert_same_bits, label

pytestmark = pytest.mark.above_kernels
each_with_state = each_case("moco", "dino", "ibot")


@pytest.fixture(autouse=True)
def _reset_compiler():
    yield
    torch.compiler.reset()


def reloaded(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("name", "options"),
    [("moco", {}), ("moco", {"memory_bank_size": 11}), ("dino", {}), ("ibot", {})],
    ids=str,
)
def test_training_continues_identically_after_saving_and_loading(name, options, device):
    case = CASES[name]
    first, second = (case.ours(seed, **options).to(device) for seed in (0, 1))
    for batch in (4, 3):
        first(*case.step(batch, device))
    second.load_state_dict(reloaded(first))
    for batch in (6, 5):
        assert_same_bits(results(second, case.step(batch, device)), results(first, case.step(batch, device)))
    assert_same_bits(state(second), state(first))


@each_case()
@pytest.mark.parametrize("how", ["autocast", torch.bfloat16, torch.float16], ids=label)
def test_half_precision_follows_float32(case, how, device):
    dtype = torch.bfloat16 if how == "autocast" else how
    module, exact = case.ours().to(device, None if how == "autocast" else dtype), case.ours().to(device)
    dtypes = {name: x.dtype for name, x in module.named_buffers()}
    tolerance = 8 * torch.finfo(dtype).eps
    for batch in (4, 5):
        arguments = case.step(batch, device, dtype)
        with torch.autocast(device, dtype, enabled=how == "autocast"):
            loss, grads = results(module, arguments)
        widened = tree_map(lambda x: x.float() if x.is_floating_point() else x, arguments)
        expected_loss, expected_grads = results(exact, widened)
        assert loss.dtype == torch.float32
        assert_close(loss, expected_loss, rtol=tolerance, atol=0)
        for grad, expected in zip(grads, expected_grads, strict=True):
            assert (grad - expected).norm() <= tolerance * expected.norm()
    assert {name: x.dtype for name, x in module.named_buffers()} == dtypes
    assert_close(state(module), state(exact), rtol=0, atol=tolerance, check_dtype=False)


@each_case()
def test_float64_stays_float64(case, unforced):
    module, single = case.ours().double(), case.ours()
    for batch in (4, 5):
        loss = module(*case.step(batch, dtype=torch.float64))
        assert loss.dtype == torch.float64
        assert_near(loss.float(), single(*case.step(batch)))


@each_with_state
@pytest.mark.parametrize("no_gradient", [torch.no_grad, torch.inference_mode])
def test_validation_leaves_the_state_alone(case, no_gradient, device):
    module = case.ours().to(device)
    module(*case.step(3, device))
    before, twin, arguments = state(module), copy.deepcopy(module), case.step(4, device)
    with no_gradient():
        loss = module.eval()(*arguments)
    assert_same_bits(state(module), before)
    assert_near(loss, twin(*arguments).detach())


@each_with_state
def test_training_in_eval_mode_still_updates_the_state(case):
    frozen, usual = case.ours().eval(), case.ours()
    for module in (frozen, usual):
        module(*case.step(3))
    assert_same_bits(state(frozen), state(usual))


@pytest.mark.parametrize(
    ("name", "options"), [("moco", {"memory_bank_size": 11}), ("dino", {}), ("ibot", {})], ids=str
)
def test_state_made_in_inference_mode_can_be_trained_on(name, options):
    case = CASES[name]
    module, arguments = case.ours(**options), case.step(3)
    with torch.inference_mode():
        module(*arguments)
    module.load_state_dict(reloaded(module))
    assert results(module, arguments)[0].isfinite()


@each_with_state
def test_two_calls_may_share_one_backward_pass(case, device):
    together, apart = case.ours().to(device), case.ours().to(device)
    steps = case.step(3, device), case.step(4, device)
    _, grads = results(lambda first, second: together(*first) + together(*second), steps)
    assert_near(grads, results(apart, steps[0])[1] + results(apart, steps[1])[1])


@each_case()
def test_no_value_is_read_on_the_host(case, device):
    module, arguments = case.ours().to(device), case.step(4, device)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:  # where reading a value raises
        loss, _ = results(module, tree_map(mode.from_tensor, arguments))
    assert loss.shape == ()


@each_case()
@pytest.mark.only_on("triton")
@pytest.mark.unpoisoned
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_no_call_synchronises_with_the_gpu(case, device):
    module, twin, arguments = case.ours().to(device), case.ours().to(device), case.step(4, device)
    expected = results(twin, arguments)  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = results(module, arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(actual, expected)


@each_case("simclr", "moco", "dino", "ibot", "koleo-p3", "paired", "clip")
def test_one_graph_handles_every_batch_size_and_epoch(case):
    module, eager = case.ours(), case.ours()
    # The ops' own tests take their graphs through the rest of the compiler.
    step = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    for index, batch in enumerate((5, 7, 13)):
        arguments, keywords = case.step(batch), {"epoch": batch + 3} if case.name == "DINOLoss" else {}
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_near(results(step, arguments, **keywords), results(eager, arguments, **keywords))
        assert_near(state(module), state(eager))


def test_a_compiled_backward_pass_uses_the_bank_from_before_the_enqueue():
    case = CASES["moco"]
    # This back end recomputes what it can going backward, and the reference gives it the chance.
    step, eager = (
        torch.compile(case.ours(), fullgraph=True, backend="aot_eager_decomp_partition"),
        case.ours(),
    )
    with tilefuse.backend("reference"):
        for _ in range(2):
            assert_near(results(step, case.step(5)), results(eager, case.step(5)))
