import pytest

from benchmarks import growth
from tilefuse.bench.cases import select_cases
from tilefuse.opinfo import nt_xent


def test_every_benchmarked_op_has_a_growth_case():
    assert set(growth.CASES) == {case.op for case in select_cases("cpu", only=(), quick=False)}


@pytest.mark.usefixtures("unforced")
def test_work_grows_with_both_sides_of_a_matrix_of_scores():
    assert growth.growth(nt_xent.case("cpu", 4), nt_xent.case("cpu", 40), seconds=0).work == 100
