"""Each design of the softmax ops is accurate, whichever the cost model would choose."""

import contextlib

import pytest
import torch

import tilefuse
from tests.kernels.case import float32_precision
from tests.support.accuracy import assert_accurate, assert_same_bits, label
from tests.support.calls import saved_bytes
from tests.support.flops import assert_flops_as_counted, interpreted_only
from tilefuse import check
from tilefuse.backends.tuning import budget
from tilefuse.backends.tuning.designs import forced_design

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = pytest.mark.only_on("triton")

# Each takes the number of rows. 130 cross a tile, a split and the smallest slab.
FORMS = {
    "nt_xent": lambda rows, **x: check.nt_xent_call(rows // 2, 5, reduction="none", **x),
    "clip": lambda rows, **x: check.info_nce_call(rows, 5, symmetric=True, normalize=False, **x),
    "symmetric": lambda rows, **x: check.info_nce_call(rows, 5, symmetric=True, reduction="none", **x),
    "in-batch": lambda rows, **x: check.info_nce_call(rows, 5, **x),
    "queue": lambda rows, **x: check.info_nce_call(rows, 5, 21, reduction="none", **x),
    "siglip": lambda rows, **x: check.siglip_loss_call(rows, 5, reduction="none", **x),
    "supcon": lambda rows, **x: check.supcon_call(rows, 5, reduction="none", **x),
    "affinity": lambda rows, **x: check.affinity_readout_call(2, 21, rows, 5, **x),
}
_KEPT = ["kept_slabs", "kept_registers"]
DESIGNS = {
    "nt_xent": ["registers", "slabs", *_KEPT],
    "clip": ["registers", "hybrid", "slabs", *_KEPT],
    "symmetric": ["registers", "hybrid", "slabs", *_KEPT],
    "in-batch": ["registers", "slabs", "kept_slabs"],
    "queue": ["registers", "slabs", "kept_slabs"],
    "siglip": ["slabs"],
    "supcon": ["registers", "slabs"],
    "affinity": ["registers", "hybrid", "slabs"],
}
HALF = [(form, design, torch.float16) for form, names in DESIGNS.items() for design in names]
EXACT = [
    (form, design, torch.float32) for form in FORMS for design in DESIGNS[form] if design.endswith("slabs")
]
EXACT += [("affinity", "kept_slabs", torch.float32)]
each_design = pytest.mark.parametrize(("form", "design", "dtype"), HALF + EXACT, ids=label)
each_slab_design = pytest.mark.parametrize(
    ("form", "design", "dtype"), [case for case in HALF + EXACT if case[1] in ("slabs", "hybrid")], ids=label
)


@contextlib.contextmanager
def memory_budget(nbytes):
    before = budget.memory_budget()
    budget.set_memory_budget(nbytes)
    try:
        yield
    finally:
        budget.set_memory_budget(before)


def features(call):
    """What gets a gradient in training. The affinity's register design needs this choice."""
    return ["reference", "target"] if call.op == "affinity_readout" else None


@each_design
def test_each_design(device, form, design, dtype):
    call = FORMS[form](130).to(device, dtype)
    with forced_design(design):
        assert_accurate(call, wrt=features(call))


@each_slab_design
def test_several_slabs(device, form, design, dtype):
    with forced_design(design), memory_budget(0):
        assert_accurate(FORMS[form](130).to(device, dtype))


@pytest.mark.parametrize("form", ["nt_xent", "clip", "queue", "affinity"])
def test_kept_scores_in_several_slabs(device, form):
    scores = {"queue": 130 * 21, "affinity": 2 * 130 * 21}.get(form, 130 * 130)
    with forced_design("kept_slabs"), memory_budget(6 * scores):
        call = FORMS[form](130).to(device)
        assert saved_bytes(call) > 4 * scores
        assert_accurate(call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
def test_slabs_of_whole_batches(device, dtype):
    with forced_design("slabs"), memory_budget(2 * 9 * 21 * 4 * dtype.itemsize):
        assert_accurate(check.affinity_readout_call(5, 21, 9, 5).to(device, dtype))


@pytest.mark.parametrize(
    ("dtype", "temperature"),
    [(torch.float16, 0.07), (torch.bfloat16, 0.031), (torch.bfloat16, 0.01), (torch.float32, 0.031)],
    ids=label,
)
def test_a_wide_queue_is_read_out_in_several_slabs(device, dtype, temperature):
    call = check.info_nce_call(130, 260, 21, temperature=temperature, reduction="none").to(device, dtype)
    with memory_budget(0):
        assert_accurate(call, wrt=["query"])


@pytest.mark.parametrize(("form", "design", "dtype"), HALF, ids=label)
def test_each_gradient_alone_at_a_low_temperature(device, form, design, dtype):
    sharp = {"scale": torch.tensor(100.0)} if form == "siglip" else {"temperature": torch.tensor(0.01)}
    call = FORMS[form](6, **sharp).to(device, torch.bfloat16)
    with forced_design(design):
        for name in call.differentiable():
            assert_accurate(call, wrt=[name])


@pytest.mark.parametrize("form", FORMS)
def test_tf32_takes_the_designs_of_half_precision(device, form):
    call = FORMS[form](18).to(device)
    exact = call.results()
    with float32_precision("tf32"):
        for design in DESIGNS[form]:
            with forced_design(design):
                for name, result in call.results().items():
                    assert (result - exact[name]).norm() < 1e-2 * exact[name].norm(), (design, name)


@pytest.mark.parametrize(
    ("length", "loss_scale"), [(2.0**-12, 2.0**-20), (2.0**10, 2.0**22)], ids=["tiny", "huge"]
)
@pytest.mark.parametrize("design", ["registers", "hybrid", "slabs"])
@pytest.mark.parametrize("queue", [None, 21])
def test_float16_derivatives_beyond_its_range(device, length, loss_scale, design, queue):
    """The rows' lengths bring the gradients themselves back into range."""
    call = check.info_nce_call(9, 8, queue, symmetric=queue is None, temperature=0.5, reduction="none")
    call = call.map(lambda _, x: x * length).to(device, torch.float16)
    with forced_design(design):
        actual = call.results(lambda **arguments: tilefuse.info_nce(**arguments).mean() * loss_scale)
    exact = call.map(lambda _, x: x.double())
    expectations = exact.results(lambda **x: tilefuse.reference.info_nce(**x).mean() * loss_scale)
    for name, expected in expectations.items():
        assert (actual[name] - expected).abs().max() < 2e-3 * expected.abs().max(), name


@pytest.mark.parametrize("form", [x for x in FORMS if x not in ("siglip", "supcon")])  # these keep none
def test_scores_are_kept_only_within_the_budget(device, form):
    call, matrix = FORMS[form](64).to(device), 4 * 64 * 21
    with forced_design("kept_slabs"):
        kept = saved_bytes(call)
        with memory_budget(matrix - 1):
            assert saved_bytes(call) <= kept - matrix + 64 * 5 * 4  # a mean negative may take their place


@pytest.mark.parametrize("form", ["nt_xent", "clip", "in-batch", "affinity"])
def test_the_budget_may_shrink_between_the_passes(device, form):
    call = FORMS[form](18).to(device)

    def then_shrink(**arguments):
        outputs = call.replace(**arguments)()
        budget.set_memory_budget(0)
        return outputs

    expected = call.results()
    with memory_budget(budget.memory_budget()):
        assert_same_bits(call.results(then_shrink), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_sum_over_several_programs(device, monkeypatch, reduction):
    monkeypatch.setattr("tilefuse.kernels.contrastive._MAX_PARTIALS_PER_PROGRAM", 0)
    assert_accurate(check.nt_xent_call(35, 5, reduction=reduction).to(device, torch.float16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=label)
def test_clips_module_learns_its_scale(device, dtype):
    def with_scale(query, key, temperature, **_):
        return tilefuse.nn.ClipLoss()(query, key, 1 / temperature)

    assert_accurate(FORMS["clip"](18).to(device, dtype), with_scale)


@interpreted_only
@each_design
def test_the_flops_are_as_counted(device, form, design, dtype):
    call = FORMS[form](18).to(device, dtype)
    with forced_design(design):
        assert_flops_as_counted(lambda: call.results(wrt=features(call)))


@interpreted_only
@pytest.mark.parametrize("design", ["registers", "kept_registers", "slabs"])
def test_the_flops_of_wide_rows_in_several_splits_are_as_counted(device, design):
    call = check.nt_xent_call(129, 200 if design == "registers" else 260).to(device, torch.bfloat16)
    with forced_design(design):
        assert_flops_as_counted(call.results)
