"""The modules against the libraries that they replace."""

import inspect

import pytest
import torch
from torch import nn

from tests.nn.steps import CASES, WIDTH, assert_near, each_case, results, state

pytestmark = pytest.mark.above_kernels


def assert_same_step(ours, theirs, arguments, **keywords):
    assert_near(results(ours, arguments, **keywords), results(theirs, arguments, **keywords))
    assert_near(state(ours), state(theirs))


@each_case()
def test_values_gradients_and_state_agree_over_several_steps(case, device):
    ours, theirs = case.ours().to(device), case.theirs().to(device)
    # The bank of 11 fills exactly: lightly drops the keys that would pass its end.
    for batch in (4, 5, 2, 3, 6):
        assert_same_step(ours, theirs, case.step(batch, device))


@each_case("simclr", "dino", "ibot", "koleo", "in-batch", "clip", "siglip", "vicreg", "barlow-twins")
def test_the_peers_arguments_defaults_and_attributes_are_there(case):
    ours, theirs = case.ours(), case.theirs()

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(x.name, x.default) for x in found if x.kind != x.KEYWORD_ONLY]

    assert parameters(type(ours)) == parameters(type(theirs))
    for path, part in theirs.named_modules():
        for name in set(dir(part)) - set(dir(nn.Module())) | {"forward"}:
            if name.startswith("_") or name in ("labels", "prev_num_logits"):  # open_clip's cache of labels
                continue
            expected, actual = getattr(part, name), getattr(ours.get_submodule(path), name)
            if inspect.ismethod(expected) and "forward" in vars(type(part)):
                assert parameters(actual) == parameters(expected), name
            elif isinstance(expected, (int, float, str, tuple)):
                assert actual == expected, name


@each_case("simclr", "moco", "dino", "ibot", "koleo", "in-batch", "clip")
@pytest.mark.parametrize("nested", [False, True], ids=["alone", "nested"])
def test_a_peers_state_loads_strictly(case, nested):
    ours, theirs = case.ours(), case.theirs()
    if "memory_bank_size" not in case.options:  # lightly does not save its bank
        theirs(*case.step(3))
    target, source = (nn.Sequential(nn.Linear(1, 1), x) if nested else x for x in (ours, theirs))
    target.load_state_dict(source.state_dict(), strict=True)
    assert_same_step(ours, theirs, case.step(4))


@each_case("simclr", "dino", "ibot")
def test_without_a_bank_our_state_loads_into_the_peer(case):
    ours, theirs = case.ours(), case.theirs()
    ours(*case.step(3))
    theirs.load_state_dict(ours.state_dict(), strict=True)
    assert_same_step(ours, theirs, case.step(4))


@each_case("dino", "ibot")
def test_the_teachers_temperature_can_be_given_in_a_call(case, device):
    ours, theirs = case.ours().to(device), case.theirs().to(device)
    calls = [{"teacher_temp": 0.3}]
    if case.name == "DINOLoss":
        calls += [{"epoch": 0}, {"epoch": 17}, {"epoch": 30}, {"epoch": 1, "teacher_temp": 0.9}]
    for keywords in calls:
        assert_same_step(ours, theirs, case.step(3, device), **keywords)


def test_the_centres_can_be_updated_directly():
    logits = torch.randn(2, 3, WIDTH)
    dinos, ibots = ((CASES[name].ours(), CASES[name].theirs()) for name in ("dino", "ibot"))
    for dino, ibot in zip(dinos, ibots, strict=True):
        dino.update_center(logits)
        ibot.center.update(logits[0])
    assert_near(*map(state, dinos))
    assert_near(*map(state, ibots))


def test_the_bank_can_be_called_directly():
    ours, theirs = CASES["moco"].ours().memory_bank, CASES["moco"].theirs().memory_bank
    for update in (True, False, True):
        keys = torch.randn(3, WIDTH)
        assert_near(ours(keys, update=update), theirs(keys, update=update))
    assert CASES["simclr"].ours().memory_bank(keys)[1] is None


@each_case("simclr", "moco", "in-batch", "unpaired", "paired")
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reductions_and_a_learnt_temperature(case, reduction, device):
    ours, theirs = (build(temperature=nn.Parameter(torch.tensor(0.3))) for build in (case.ours, case.theirs))
    for module in (ours, theirs):
        getattr(module.to(device), "cross_entropy", module).reduction = reduction
        module(*case.step(3, device)).sum().backward()
    assert_near(ours.temperature.grad, theirs.temperature.grad)
    assert_same_step(ours, theirs, case.step(4, device))


@pytest.mark.parametrize("options", [{"p": 1}, {"p": torch.inf}, {"eps": 0.0}, {"eps": 0.01}], ids=str)
def test_koleo_in_other_norms(options, device):
    case = CASES["koleo"]
    assert_same_step(case.ours(**options), case.theirs(**options), case.step(9, device))


@pytest.mark.parametrize(
    ("scale", "bias"), [(2.0, None), ((), ()), ((1,), (1,)), ((), -3.0), ((4, 1), None), ((), (4,))], ids=str
)
@each_case("clip", "siglip")
def test_every_kind_of_scale_and_bias(case, scale, bias, device):
    ours, theirs = case.ours(), case.theirs()
    extras = [
        (torch.rand(x, device=device) + 1).requires_grad_() if isinstance(x, tuple) else x
        for x in (scale, bias)
    ]
    arguments = *case.step(4, device)[:2], *extras
    assert_same_step(ours, theirs, arguments)
    assert_near(ours(*arguments, output_dict=True), theirs(*arguments, output_dict=True))
    assert_near(ours.get_logits(*arguments), theirs.get_logits(*arguments))
    sizes = (4,) if case.name == "ClipLoss" else (torch.float32, 4)
    assert_near(ours.get_ground_truth(device, *sizes), theirs.get_ground_truth(device, *sizes))


def test_clip_takes_open_clip_3s_arguments():
    assert CASES["clip"].ours(use_horovod=False).world_size == 1
    with pytest.raises(ValueError, match="use_horovod must be False"):
        CASES["clip"].ours(use_horovod=True)


@pytest.mark.parametrize(
    "labels", [[5, 5, 5, 5], [0, 1, 2, 3], [0.5, 0.25, 0.5, 0.25], [-0.0, 0.0, 1.0, 2.0]], ids=str
)
def test_supcon_with_any_labels(labels):
    case = CASES["supcon"]
    assert_same_step(case.ours(), case.theirs(), (case.step(4)[0], torch.tensor(labels)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, shape) for name in ("vicreg", "barlow-twins") for shape in [(40, 7), (9, 9), (16, 600)]),
        ("vicreg", (5, 3, 8)),
    ],
    ids=str,
)
def test_decorrelation_of_tall_square_and_wide_batches(name, shape):
    first = 3 + 0.5 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    views = [x.requires_grad_() for x in (first, first + 0.1 * first.flip(0))]
    assert_same_step(CASES[name].ours(), CASES[name].theirs(), views)


@each_case("vicreg", "barlow-twins")
def test_decorrelation_saves_no_matrix_of_the_width_squared(case):
    sizes, views = [], torch.randn(2, 4, 300, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: None):
        case.ours()(*views)
    assert max(sizes) == 4 * 300
    with pytest.raises(ValueError, match="at least 2 rows"):
        case.ours()(*views[:, :1])
