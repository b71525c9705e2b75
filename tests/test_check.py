"""`tilefuse.check` passes correct results, and fails slightly wrong ones."""

import math

import pytest
import torch

import tilefuse
from tests.support.accuracy import assert_same_bits, each_dtype
from tests.support.calls import each_sample, reference_of
from tilefuse import _C, backends, check


def failures(call, function):
    return [error.result for error in check.measure(call, function) if not error.passed]


def test_every_op_passes_on_every_target_in_every_dtype():
    state = torch.get_rng_state()
    with torch.no_grad():
        checks = list(check.run_checks())
    assert [x for x in checks if not (x.passed and 0 <= x.error <= x.allowed and not x.message)] == []
    ops = {check.sample(name).op for name in check.SAMPLES}
    expected = [
        (op, x, dtype) for op in ops for x in check.targets() if x.has(op) for dtype in backends.KERNEL_DTYPES
    ]
    found = [(x.op, check.Target(x.backend, x.device, x.instruction_set), x.dtype) for x in checks]
    assert sorted(found, key=str) == sorted(expected, key=str)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_instruction_set_is_a_target(unforced):
    from tilefuse.backends.native import runtime

    in_use = []
    for target in check.targets():
        if target.backend == "native":
            with target.forced():
                in_use.append(runtime.instruction_set())
    assert in_use == list(runtime.instruction_sets())
    assert in_use[-1] == "baseline"


@pytest.fixture
def checks_with_poly_backward(monkeypatch):
    """Runs the native checks of two ops, with `corrupt` applied to what poly's backward kernel writes."""

    def run(corrupt):
        backward = _C.poly_backward

        def corrupted(*tensors):
            backward(*tensors)
            corrupt(*tensors[-2:])

        monkeypatch.setattr(_C, "poly_backward", corrupted)
        monkeypatch.setattr(
            check.runner, "SAMPLES", {op: check.SAMPLES[op] for op in ("poly", "gather_tokens")}
        )
        with tilefuse.backend("native"):
            checks = list(check.run_checks())
        assert {(x.op, x.passed) for x in checks} == {("poly", False), ("gather_tokens", True)}
        return [x for x in checks if not x.passed]

    return run


def test_a_wrong_kernel_fails(checks_with_poly_backward):
    for failed in checks_with_poly_backward(lambda _, grad_coefficients: grad_coefficients.mul_(1.1)):
        assert failed.error > failed.allowed
        assert "gradient of coefficients is off by" in failed.message


def test_a_kernel_that_raises_fails_with_its_message(checks_with_poly_backward):
    for failed in checks_with_poly_backward(lambda *_: 1 / 0):
        assert math.isnan(failed.error)
        assert failed.message.startswith("ZeroDivisionError: division by zero")


@each_sample
def test_an_error_of_one_part_in_30000_fails_in_float32(sample_name):
    call = check.sample(sample_name)

    def slightly_off(**arguments):
        outputs = call.replace(**arguments)(reference_of(call))
        return tuple(x * (1 + 3e-5) if x.is_floating_point() else x for x in outputs)

    assert set(failures(call, slightly_off)) >= call.results(slightly_off).keys() - {
        "gradient of temperature"
    }


@each_dtype
def test_the_correctly_rounded_result_passes(dtype):
    def rounded(z, coefficients):
        return tilefuse.reference.poly(z.double(), coefficients.double()).to(dtype)

    assert failures(check.sample("poly").to("cpu", dtype), rounded) == []


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_element_that_is_not_finite_fails(value):
    def corrupted(z, coefficients):
        result = tilefuse.reference.poly(z, coefficients)
        result.data[3, 5] = value
        return result

    assert failures(check.sample("poly"), corrupted) == ["output 0"]


def test_a_hidden_nan_fails():
    call = check.sample("poly")
    call.arguments["z"][3, 5] = torch.nan
    assert "output 0" in failures(call, lambda **arguments: tilefuse.reference.poly(**arguments).nan_to_num())


@pytest.mark.parametrize(
    "corrupt",
    [lambda x: x.flip(1), lambda x: x.roll(1, 0), lambda x: x - 131, lambda x: x[:, [0, 0, 2, 3, 4]]],
    ids=["order", "another query's", "negative", "repeated"],
)
def test_wrong_indices_fail_even_with_the_right_cosines(corrupt):
    call = check.sample("knn")
    call.arguments["bank"][1:130:2] = call.arguments["bank"][:130:2]  # so that a repeat has the right cosine

    def corrupted(**arguments):
        cosines, indices = tilefuse.reference.knn(**arguments)
        return cosines, corrupt(indices)

    assert failures(call, corrupted) == ["output 1"]


def test_indices_may_differ_among_rows_that_tie():
    call = check.sample("knn")
    call.arguments["bank"][:] = call.arguments["bank"][0].clone()

    def last_rows(**arguments):
        cosines, indices = tilefuse.reference.knn(**arguments)
        return cosines, 130 - indices

    assert failures(call, last_rows) == []


def test_an_op_that_works_in_place_is_checked_on_what_it_writes_and_restored():
    call = check.sample("ema_update_")
    assert failures(call, lambda **_: None) == ["output 0", "output 1"]
    assert failures(call, tilefuse.reference.ema_update_) == []
    assert_same_bits(call.tensors(), check.sample("ema_update_").tensors())


def test_a_wrong_dtype_raises():
    with pytest.raises(TypeError, match=r"output 0 is \(torch\.float64"):
        check.measure(check.sample("poly"), lambda **arguments: tilefuse.reference.poly(**arguments).double())


def test_the_target_fixture_fills_empty_tensors_with_nan(device):
    assert torch.empty(3, device=device).isnan().all()
