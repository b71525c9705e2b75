"""The distillation and Sinkhorn kernels across tiles, splits and slabs, at sizes for the interpreter."""

import pytest
import torch

import tilefuse
from tests.kernels.case import float32_precision
from tests.support.accuracy import assert_accurate, assert_same_bits, each_dtype
from tests.support.calls import saved_bytes
from tests.support.flops import assert_flops_as_counted, interpreted_only
from tilefuse import check
from tilefuse.backends.tuning.designs import forced_design
from tilefuse.ops.dino_loss import from_logits

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")

from tilefuse.kernels import dino_head_loss, dino_loss, head_slab, ibot_loss, sinkhorn  # noqa: E402


@pytest.fixture
def set_budget():
    before = tilefuse.memory_budget()
    yield tilefuse.set_memory_budget
    tilefuse.set_memory_budget(before)


@pytest.fixture
def slabs(monkeypatch):
    """Lists each slab's count of samples, and whether its logits are recomputed."""
    seen, row_statistics = [], head_slab.row_statistics

    def noting(student, weight, *rest):
        seen.append((student.rows, weight is not None))
        return row_statistics(student, weight, *rest)

    monkeypatch.setattr(head_slab, "row_statistics", noting)
    return seen


def rising(call):
    """Each tile raises the rows' maxes, so that what was summed before it must be rescaled."""
    return call.map(lambda _, x: x + torch.linspace(0, 2, x.shape[-1]) if x.ndim > 1 else x)


@pytest.mark.parametrize("splits", [1, 2])
def test_prototypes_in_several_steps_and_splits(device, monkeypatch, splits):
    for module in (dino_loss, head_slab):
        monkeypatch.setattr(module, "split_count", lambda *_, **__: splits)
    assert_accurate(rising(check.dino_loss_call(1, 8300, 2, 1)).to(device))
    assert_accurate(check.dino_head_loss_call(1, 8300, 2, 1).to(device))
    with forced_design("recomputed"):
        assert_accurate(check.dino_head_loss_call(2, 300, 2, 2, width=70).to(device, torch.float16))


@pytest.mark.parametrize("steps", [1, 8], ids=["several programs", "one program"])
def test_the_loss_is_summed_over_several_tiles(device, monkeypatch, steps):
    monkeypatch.setattr(dino_loss, "_MERGE_TILE", 8)
    monkeypatch.setattr(dino_loss, "_MERGE_STEPS", steps)
    assert_accurate(check.dino_loss_call(5, 9).to(device))
    assert_accurate(check.ibot_loss_call(19, 9).to(device))


def test_each_samples_sum_over_its_pairs(device):
    """As a call with `group` needs."""
    arguments = check.dino_loss_call(3, 9).to(device).tracked(["student"]).arguments.values()
    sums, _ = from_logits(*arguments, True, None, "triton")
    expected = tilefuse.reference.distillation.cross_entropies(*arguments, True)
    student, grad = next(iter(arguments)), torch.randn(6, device=device)[::2]
    results = [(x, *torch.autograd.grad(x, student, grad)) for x in (sums, expected)]
    torch.testing.assert_close(*results)


@each_dtype
def test_stored_logits_in_several_slabs(device, monkeypatch, set_budget, slabs, dtype):
    set_budget(0)
    monkeypatch.setattr(dino_head_loss, "_MIN_ROWS", 6)
    assert_accurate(check.dino_head_loss_call(5, 2100).to(device, dtype))
    assert_accurate(check.ibot_head_loss_call(8).to(device, dtype))
    assert slabs == [(count, False) for count in (1, 2, 2, 2, 6)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_recomputed_logits_in_several_slabs(device, set_budget, slabs, dtype):
    set_budget(64 * 5 * 131 * 2)
    with forced_design("recomputed"):
        assert_accurate(check.dino_head_loss_call(70, 131).to(device, dtype))
        assert_accurate(check.ibot_head_loss_call(170, 131).to(device, dtype))
    assert slabs == [(count, True) for count in (6, 64, 42, 128)]


@pytest.mark.parametrize("wrt", [[], ["student"], ["student_weight"]], ids=str)
def test_a_subset_of_the_gradients_in_several_slabs(device, set_budget, slabs, wrt):
    set_budget(0)
    assert_accurate(check.ibot_head_loss_call(131, 9).to(device), wrt=wrt)
    assert len(slabs) == 2


def test_recomputed_logits_of_a_view_with_no_pair_reach_no_result(device, slabs):
    call = check.dino_head_loss_call(2, 19, views=2, teacher_views=1).to(device, torch.float16)
    with forced_design("recomputed"):
        expected = call.results()
        call.arguments["student"][0] = torch.nan
        actual = call.results()
    assert slabs == [(2, True)] * 2
    for name in ("output 0", "gradient of student"):
        assert_same_bits(actual[name], expected[name])


def test_no_more_than_the_gradients_is_kept_for_the_backward_pass(device):
    call = check.dino_head_loss_call(5, 300).to(device)
    assert saved_bytes(call) == call.arguments["student"].nbytes + call.arguments["student_weight"].nbytes


def test_a_graph_that_was_exported_with_no_gradients_still_gives_them(device):
    class Loss(torch.nn.Module):
        def forward(self, **arguments):
            return tilefuse.dino_head_loss(**arguments)

    call = check.dino_head_loss_call(2, 9).to(device)
    exported = torch.export.export(Loss(), (), call.arguments).module()
    torch.testing.assert_close(call.results(exported), call.results())


def test_patch_weights_of_more_images_and_patches_than_a_block(device, monkeypatch):
    monkeypatch.setitem(ibot_loss._TILES.entries["default"], "BLOCK", 4)
    mask = torch.rand(11, 3, 4, device=device) < torch.linspace(0, 1, 11, device=device)[:, None, None]
    counts = mask.sum((1, 2))
    weights = ibot_loss.patch_weights(mask, int(counts.sum()), 7)
    torch.testing.assert_close(weights, (1 / (7 * counts)).repeat_interleave(counts))


@interpreted_only
@pytest.mark.parametrize("design", ["stored", "recomputed"])
def test_flops_are_as_counted(device, design):
    call = check.dino_head_loss_call(65, 131, 2, 1, width=33).to(device)
    with forced_design(design), float32_precision("tf32"):
        assert "head_slab._loss_kernel" in assert_flops_as_counted(call.results)


@pytest.mark.parametrize(
    ("length", "loss_scale"), [(2.0**10, 2.0**-20), (2.0**-10, 2.0**19)], ids=["tiny", "huge"]
)
def test_a_gradient_of_the_logits_beyond_float16s_range(device, length, loss_scale):
    """The prototypes' length brings the features' gradient back into range."""
    factors = {"student_weight": length, "student": 1 / length}
    call = check.dino_head_loss_call(2).map(lambda name, x: x * factors.get(name, 1))
    call = call.to(device, torch.float16)

    def gradient(call, function):
        results = call.results(lambda **x: function(**x)[0] * loss_scale, ["student"])
        return results["gradient of student"]

    expected = gradient(call.map(lambda _, x: x.double()), tilefuse.reference.dino_head_loss)
    assert (gradient(call, tilefuse.dino_head_loss) - expected).abs().max() < 3e-3 * expected.abs().max()


@pytest.mark.parametrize("splits", [1, 2])
def test_sinkhorn_in_several_steps_and_splits(device, monkeypatch, splits):
    monkeypatch.setattr(sinkhorn, "split_count", lambda *_, **__: splits)
    assert_accurate(rising(check.sinkhorn_call(5, 4100, iterations=2)).to(device))
