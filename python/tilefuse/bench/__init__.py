"""Times each op beside the fastest ways to compute it without tilefuse. It needs torch alone.

results = run_cases(device="cpu", only=["nt_xent"])
print(markdown(report(results)))
"""

from tilefuse.bench.cases import select_cases
from tilefuse.bench.reports import load_report, report
from tilefuse.bench.results import Measurement, Result
from tilefuse.bench.runner import quick_results, run_case, run_cases
from tilefuse.bench.tables import markdown

__all__ = [
    "Measurement",
    "Result",
    "load_report",
    "markdown",
    "quick_results",
    "report",
    "run_case",
    "run_cases",
    "select_cases",
]
