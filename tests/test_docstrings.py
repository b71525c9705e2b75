"""Every public function and class has an example in its docstring, and the example runs."""

import doctest
import importlib
import inspect

import pytest
import torch

from tests.compatibility.interface import DOCUMENTED, MODULES


def public_definitions():
    """Each function and class once, under the first public name that it has."""
    names = [f"{module}.{x}" for module in MODULES for x in importlib.import_module(module).__all__]
    found = {}
    for name in names + DOCUMENTED:
        module, _, attribute = name.rpartition(".")
        value = getattr(importlib.import_module(module), attribute)
        # A reference has its op's signature, and the op's example stands for both.
        if inspect.isclass(value) or (
            inspect.isfunction(inspect.unwrap(value)) and "reference" not in module
        ):
            found.setdefault(value, name)
    return [pytest.param(value, id=name) for value, name in found.items()]


@pytest.mark.parametrize("definition", public_definitions())
def test_the_example_runs(definition, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    tests = doctest.DocTestFinder().find(definition, globs={})
    assert any(test.examples for test in tests), "the docstring has no example"
    report = []
    for test in tests:
        torch.manual_seed(0)
        runner.run(test, out=report.append)
    assert not runner.failures, "".join(report)
