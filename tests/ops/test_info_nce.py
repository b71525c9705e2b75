import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilefuse
from tests.support.accuracy import assert_accurate, assert_same_bits, dtypes, each_dtype, each_shape
from tilefuse.check import info_nce_call

FORMS = {"in-batch": {}, "symmetric": {"symmetric": True}, "queue": {"queue": 21}}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@each_shape(  # queries, width, negatives
    small=[(1, 3, 17), (3, 130, 1), (17, 2, 65), (65, 17, 130)],
    big=[(130, 128, 900), (64, 64, 256), (401, 33, 2500), (70, 300, 97), (33, 2048, 130)],
)
def test_sizes_with_a_queue(device, shape, dtype):
    assert_accurate(info_nce_call(*shape, reduction="none").to(device, dtype))


@pytest.mark.parametrize("symmetric", [False, True])
@each_shape(small=[(3, 130), (17, 2), (70, 17)], big=[(260, 128), (901, 33), (97, 300), (70, 2048)])
def test_sizes_in_batch(device, shape, dtype, symmetric):
    assert_accurate(info_nce_call(*shape, symmetric=symmetric, reduction="none").to(device, dtype))


@each_form
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_reductions(device, form, reduction):
    assert_accurate(info_nce_call(9, 5, **form, reduction=reduction, temperature=0.07).to(device))


@each_form
@each_dtype
def test_raw_dot_products(device, form, dtype):
    assert_accurate(info_nce_call(17, **form, normalize=False, reduction="none").to(device, dtype))


@each_form
def test_raw_dot_products_beyond_the_range_of_exp(device, form):
    assert_accurate(info_nce_call(17, **form, normalize=False, temperature=torch.tensor(0.02)).to(device))


@each_form
@pytest.mark.parametrize("temperature", [0.01, 0.001])
@pytest.mark.parametrize("batch", [17, pytest.param(400, marks=pytest.mark.big)])
def test_low_temperatures(device, form, temperature, batch):
    call = info_nce_call(batch, **form, temperature=torch.tensor(temperature), reduction="none")
    assert_accurate(call.to(device))


@each_form
def test_keys_that_nearly_equal_their_queries(device, form):
    call = info_nce_call(17, 32, **form, temperature=0.1, reduction="none")
    call = call.replace(key=call.arguments["query"] + 0.05 * call.arguments["key"])
    assert_accurate(call.to(device), cancelling=10)


@each_form
@pytest.mark.parametrize("scale", [0.0, 1e-13])
def test_rows_shorter_than_the_normalisations_eps(device, form, scale):
    for name in ("query", "key", "negatives")[: 3 if "queue" in form else 2]:
        call = info_nce_call(9, **form, reduction="none").to(device)
        call.arguments[name][2] *= scale
        assert_accurate(call)


@each_dtype
def test_identical_rows(device, dtype):
    row = torch.randn(24, device=device).to(dtype)
    loss = tilefuse.info_nce(row.repeat(4, 1), row.repeat(4, 1), row.repeat(9, 1), temperature=0.5)
    assert loss.item() == pytest.approx(math.log(10), abs=4 * torch.finfo(dtype).eps + 1e-6)


@pytest.mark.parametrize("form", [{"batch": 1}, {"batch": 1, "symmetric": True}, {"queue": 0}], ids=str)
def test_no_negatives_give_zero_loss(device, form):
    for name, result in info_nce_call(**form).to(device).results().items():
        assert not result.any(), f"{name} is {result}"


def test_the_queue_may_be_overwritten_before_the_backward_pass(target):
    call = info_nce_call(9, queue=21).to(target.device)
    wrt = ("query", "key", "temperature")
    expected = call.results(wrt=wrt)

    def then_enqueue(negatives, **arguments):
        loss = tilefuse.info_nce(negatives=negatives, **arguments)
        negatives.fill_(torch.nan)
        return loss

    assert_same_bits(call.results(then_enqueue, wrt), expected)


@given(st.integers(2, 40), st.integers(2, 40), st.none() | st.integers(1, 70), st.booleans(), dtypes)
def test_any_call(device, batch, width, queue, normalize, dtype):
    torch.manual_seed(0)
    symmetric = queue is None and batch % 2 == 0
    call = info_nce_call(batch, width, queue, symmetric=symmetric, normalize=normalize, reduction="none")
    assert_accurate(call.to(device, dtype))


def test_symmetric_refuses_negatives():
    with pytest.raises(ValueError, match="negatives must be None"):
        info_nce_call(queue=3, symmetric=True)()


@pytest.mark.parametrize("normalize", [False, True])
def test_in_batch_and_hard_negatives_together(device, normalize):
    call = info_nce_call(6, 5, 9, in_batch=True, normalize=normalize).to(device)
    query, *candidates = (call.arguments[name] for name in ("query", "key", "negatives"))
    rows = [torch.nn.functional.normalize(x) if normalize else x for x in (query, torch.cat(candidates))]
    logits = rows[0] @ rows[1].T / call.arguments["temperature"]
    torch.testing.assert_close(
        call()[0], torch.nn.functional.cross_entropy(logits, torch.arange(6, device=device))
    )
    assert_accurate(call)
