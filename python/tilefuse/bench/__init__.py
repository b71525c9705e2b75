"""Times each op against its peers, the fastest ways to compute it without tilefuse. It needs only torch.

A case is one op at one size. A step is a forward pass plus, if the op has one, a backward pass. A case's
contenders are tilefuse and the peers.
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
