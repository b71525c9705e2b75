import pytest

import tilefuse
from tests.support.process import output_of
from tilefuse.backends.tuning import budget


def test_it_can_be_set():
    tilefuse.set_memory_budget(5)
    assert tilefuse.memory_budget() == 5


def test_it_comes_from_the_environment():
    assert (
        int(output_of("import tilefuse; print(tilefuse.memory_budget())", TILEFUSE_BUDGET_MIB="3")) == 3 << 20
    )


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (0.5, TypeError), ("1 GiB", TypeError)])
def test_a_bad_budget_is_refused(value, error):
    with pytest.raises(error, match="nbytes must be"):
        tilefuse.set_memory_budget(value)


def test_a_variable_that_is_not_a_number_is_refused(monkeypatch):
    monkeypatch.setenv("TILEFUSE_BUDGET_MIB", "1 GiB")
    with pytest.raises(ValueError, match="TILEFUSE_BUDGET_MIB must be a whole number"):
        budget._from_environment()
