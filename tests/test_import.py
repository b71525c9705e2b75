import inspect
import sys

import pytest

import tilefuse
from tests.support.process import output_of
from tilefuse import check

OPS = tilefuse.reference.__all__


def test_importing_needs_only_torch_and_numpy_and_loads_no_kernels():
    code = """
import sys, numpy, torch
before = set(sys.modules)
import tilefuse
print(*set(sys.modules) - before, sep="\\n")
print("then")
import tilefuse.check
print(*set(sys.modules) - before, sep="\\n")
"""
    package, with_check = (set(part.split()) for part in output_of(code).split("\nthen\n"))
    assert {name.partition(".")[0] for name in with_check} - sys.stdlib_module_names == {"tilefuse"}
    assert not package & {"tilefuse.kernels", "tilefuse.backends.native", "tilefuse._cuda"}


@pytest.mark.parametrize("op", OPS)
def test_an_op_and_its_reference_take_the_same_arguments(op):
    assert op in tilefuse.__all__
    assert inspect.signature(getattr(tilefuse, op)) == inspect.signature(getattr(tilefuse.reference, op))


def test_every_op_with_kernels_has_a_sample():
    assert {check.sample(name).op for name in check.SAMPLES} == set(OPS) - {
        "random_masking",
        "info_nce_bound",
    }
