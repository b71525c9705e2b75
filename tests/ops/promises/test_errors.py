"""A wrong shape, dtype, device, temperature or index raises an error that names the argument."""

import re

import pytest
import torch

from tests.support.calls import arrays, changed, each_sample, reference_of, temperatures
from tests.support.process import run_python
from tilefuse import check

each_indexed_op = pytest.mark.parametrize("op", ["gather_tokens", "embed_visible", "scatter_tokens"])
each_temperature = pytest.mark.parametrize(
    ("op", "name"),
    [(op, name) for op in check.SAMPLES if "-" not in op for name in temperatures(check.sample(op))],
)

# The change, its error, and a pattern for the "op.argument"s for which the change is valid.
MISTAKES = {
    "one more dimension": (
        lambda x: x[None],
        ValueError,
        r".*temperature|siglip_loss\.(scale|bias)|poly\.z|ibot.*\.mask",
    ),
    "int32": (lambda x: x.int(), (TypeError, ValueError), r".*\.(mask|labels)"),
    "an array": (lambda x: x.numpy(), TypeError, ""),
}


def naming(*names):
    return rf"(?<!\w)({'|'.join(map(re.escape, names))}) (must|is|has|holds|of)"


@each_sample
@pytest.mark.parametrize(("change", "error", "exempt"), MISTAKES.values(), ids=MISTAKES)
def test_a_wrong_tensor(sample_name, change, error, exempt):
    call = check.sample(sample_name)
    for name in call.tensors():
        if not re.fullmatch(exempt, f"{call.op}.{name}"):
            with pytest.raises(error, match=naming(name)):
                changed(call, name, change)()


@each_sample
def test_a_tensor_on_another_device(sample_name):
    call = check.sample(sample_name)
    for name in list(call.tensors())[1:]:
        with pytest.raises(ValueError, match=rf"{re.escape(name)} is on meta"):
            changed(call, name, lambda x: x.to("meta"))()


@each_sample
def test_sizes_that_disagree(sample_name):
    """A shortened dimension is refused whenever the reference fails on it too."""
    call = check.sample(sample_name)
    refused = 0
    for name, x in call.tensors().items():
        for dimension, size in enumerate(x.shape):
            wrong = changed(call, name, lambda x, d=dimension, size=size: x.narrow(d, 0, size - 1))
            try:
                wrong(reference_of(call))
            except (RuntimeError, ValueError, IndexError):
                with pytest.raises(ValueError, match=naming(*call.tensors())):
                    wrong()
                refused += 1
    assert refused or len(arrays(call)) == 1


@each_temperature
@pytest.mark.parametrize("value", [0.0, -0.1, torch.inf, torch.nan])
@pytest.mark.parametrize("kind", [float, torch.tensor], ids=["number", "tensor"])
def test_a_temperature_out_of_range(op, name, value, kind):
    with pytest.raises(ValueError, match=f"^{name} must be positive and finite"):
        check.sample(op, **{name: kind(value)})()


@each_temperature
@pytest.mark.parametrize("value", [1e-60, 1e60])
def test_a_temperature_that_float32_cannot_hold(op, name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        check.sample(op, **{name: value})()


@each_temperature
def test_several_temperatures(op, name):
    with pytest.raises(ValueError, match=f"^{name} must be one floating-point number"):
        check.sample(op, **{name: torch.ones(2)})()


@pytest.mark.parametrize("op", ["nt_xent", "info_nce", "siglip_loss", "supcon"])
def test_an_unknown_reduction(op):
    with pytest.raises(ValueError, match="reduction must be one of 'mean', 'sum', 'none'; got 'max'"):
        check.sample(op, reduction="max")()


def assert_index_refused(target, op, expression):
    """With `expression` as the last index of `keep`."""
    code = f"""
import torch, tilefuse.check
call = tilefuse.check.sample({op!r}).to({target.device!r})
keep, length = call.arguments["keep"], len(call.arguments["position"])
keep[-1, -1] = {expression}
call()[0].cpu()
"""
    if target.device == "cpu":
        with pytest.raises(IndexError, match="keep"):
            exec(code, {})
    else:  # a device-side assert ends the process's use of the GPU
        assert "device-side assert" in run_python(code, TILEFUSE_BACKEND=target.backend).stderr


@each_indexed_op
@pytest.mark.parametrize("index", ["-1", "length", "2**32 + keep[-1, -1]"])
def test_an_index_out_of_range(target, op, index):
    assert_index_refused(target, op, index)


def test_scattering_to_one_place_twice(target):
    assert_index_refused(target, "scatter_tokens", "keep[-1, 0]")


@each_indexed_op
def test_indices_that_change_before_the_backward_pass(device, op):
    call = check.sample(op).to(device).tracked()
    loss = call()[0].sum()
    call.arguments["keep"].fill_(2**40)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
