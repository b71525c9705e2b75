"""The manual's reference of the methods is generated from their docstrings."""

import dataclasses
import doctest
import inspect
import re

import pytest

from tests.methods import small
from tilefuse import methods
from tilefuse.methods import METHODS, settings_for


@pytest.mark.parametrize("name", METHODS)
def test_the_attributes_sections_list_exactly_the_settings(name):
    settings = settings_for(name)
    docstrings = "\n".join(inspect.getdoc(base) for base in type(settings).__mro__[:-1])
    documented = set(re.findall(r"^    (\w+): ", docstrings, re.MULTILINE)) - {"ValueError", "for_tracking"}
    assert documented == {field.name for field in dataclasses.fields(settings)}


@pytest.mark.parametrize("name", METHODS)
def test_the_examples_of_the_method_and_its_settings_run(name):
    """Exported classes are left to tests/test_docstrings.py."""
    method = next(base for base in type(small.build(name)).__mro__ if ">>>" in (base.__doc__ or ""))
    assert method is not methods.Method, "the method's docstring has no example"
    runner, report = doctest.DocTestRunner(), []
    for cls in (type(settings_for(name)), method):
        if cls.__name__ not in methods.__all__:
            (test,) = (x for x in doctest.DocTestFinder().find(cls, globs={}) if x.examples)
            runner.run(test, out=report.append)
    assert not runner.failures, "".join(report)
