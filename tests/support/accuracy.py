"""Assertions on top of `tilefuse.check.measure`, and the parameters that most tests run over."""

import itertools

import pytest
import torch
from hypothesis import strategies

from tests.support.interpreter import INTERPRETED
from tilefuse import check
from tilefuse.backends import KERNEL_DTYPES


def label(value):
    """A test id."""
    if isinstance(value, (tuple, list)):
        return "x".join(map(label, value))
    return str(value).removeprefix("torch.")


# The interpreter has no bfloat16 arithmetic, so there only its loads and stores need a test.
TESTED_DTYPES = (torch.float32, torch.float16) if INTERPRETED else KERNEL_DTYPES
each_dtype = pytest.mark.parametrize("dtype", TESTED_DTYPES, ids=label)
each_half = pytest.mark.parametrize("dtype", TESTED_DTYPES[1:], ids=label)
dtypes = strategies.sampled_from(KERNEL_DTYPES)


def each_shape(small, big):
    """Parameters `shape` and `dtype`. Big shapes run in float32, and the first also in bfloat16."""
    cases = [pytest.param(*case) for case in itertools.product(small, TESTED_DTYPES)]
    big_cases = [(shape, torch.float32) for shape in big] + [(big[0], torch.bfloat16)]
    cases += [pytest.param(*case, marks=pytest.mark.big) for case in big_cases]
    return pytest.mark.parametrize(("shape", "dtype"), cases, ids=label)


def assert_accurate(call, function=None, **options):
    """The call's values and gradients meet the accuracy rule of `tilefuse.check`."""
    failures = [str(error) for error in check.measure(call, function, **options) if not error.passed]
    assert not failures, f"{call.op}: {'; '.join(failures)}"


def assert_same_bits(actual, expected):
    """For two dicts of results."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def with_dtypes(call, **dtypes):
    return call.map(lambda name, x: x.to(dtypes.get(name, x.dtype)))
