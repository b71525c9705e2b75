"""A report as tables of text."""

from collections.abc import Collection
from dataclasses import dataclass

from tilefuse.bench.kernel_time import PROFILER
from tilefuse.bench.reports import Report, caption, results_of
from tilefuse.bench.results import Measurement, Result
from tilefuse.opinfo.core import MIB

LEGEND = (
    "A time is the median over interleaved rounds of a forward pass and, if the op has one, a backward pass; "
    "± is half the interquartile range. A ratio is a peer's time over ours. Memory is a step's peak beyond "
    "the inputs and any scratch kept from earlier steps; outputs is the part of it that the outputs and "
    "gradients take. The ceiling is the device's measured arithmetic peak or memory bandwidth, whichever "
    "bounds the op."
)
FIGURES = {"time", "±", "ratio", "kernels", "their ratio", "memory", "outputs"}  # right-aligned columns
_KERNEL_COLUMNS = ["kernels", "their ratio"]


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]  # a row of one cell is a heading


def summary(results: list[Result]) -> Table:
    """One row per case."""
    header = ["case", "time", "fastest peer", "ratio", "target", "share of ceiling"]
    rows = [_summary_row(result) for result in results]
    if _has_kernel_times(results):
        header[4:4] = _KERNEL_COLUMNS
        for row, result in zip(rows, results, strict=True):
            row[4:4] = _kernel_time(result.ours), format_ratio(result.kernel_ratio)
    return Table(header, rows)


def details(results: list[Result]) -> Table:
    """One row per contender, under a heading for each case."""
    rows, kernels = [], _has_kernel_times(results)
    for result in results:
        rows += [[result.title], *(_detail_row(result, x, kernels) for x in result.contenders)]
    return Table(["contender", "time", "±", "ratio", *_KERNEL_COLUMNS * kernels, "memory", "outputs"], rows)


def notes(results: list[Result]) -> list[str]:
    """Footnotes: why a contender has no time, and how the kernels were timed."""
    cases: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for contender in result.contenders:
            if contender.absence:
                cases.setdefault((contender.name, contender.absence), []).append(result.title)
    lines = []
    for (name, absence), where in cases.items():
        lines.append(
            f"{name} has no time in {where[0] if len(where) == 1 else f'{len(where)} cases'}: {absence}."
        )
    if _has_kernel_times(results):
        lines.append(
            "Time is a Python loop's, which the targets bound. Kernels is the replay of a CUDA graph, or "
            "with * the profiler's sum of kernels, for a step that cannot be captured. Each ratio in the "
            "summary is to the peer that is fastest by that measure."
        )
    return lines


def _has_kernel_times(results: list[Result]) -> bool:
    return any(x.kernel_seconds for result in results for x in result.contenders)


def markdown(report: Report) -> str:
    """Formats a report as Markdown: a caption, a summary table, a table of every contender, and notes.

    Example:
        >>> from tilefuse.bench import Measurement, Result, markdown, report
        >>> ours, eager = Measurement("tilefuse", seconds=0.002), Measurement("eager", seconds=0.008)
        >>> text = markdown(report([Result("poly", "B=8", "cpu", "float32", ours, [eager])]))
        >>> "| poly B=8 | 2.00 ms | eager, 8.00 ms | 4.00× |" in text
        True
    """
    results = results_of(report)
    tables = [markdown_table(table) for table in (summary(results), details(results))]
    return "\n\n".join([f"{caption(report)}.", *tables, LEGEND, *notes(results)]) + "\n"


def markdown_table(table: Table, figures: Collection[str] = FIGURES) -> str:
    rule = ["---:" if column in figures else "---" for column in table.header]
    blanks = [""] * (len(table.header) - 1)
    rows = [table.header, rule, *([f"**{row[0]}**", *blanks] if len(row) == 1 else row for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _summary_row(result: Result) -> list[str]:
    peer = result.fastest_peer
    return [
        result.title,
        _time(result.ours),
        f"{peer.name}, {_time(peer)}" if peer else "",
        format_ratio(result.ratio),
        _verdict(result),
        _fraction_of_ceiling(result),
    ]


def _detail_row(result: Result, contender: Measurement, kernels: bool) -> list[str]:
    ours = contender is result.ours
    kernel_cells = [_kernel_time(contender), format_ratio(result.kernel_ratios.get(contender.name))]
    return [
        contender.name,
        _time(contender),
        "" if contender.spread is None else f"{contender.spread / 2:.0%}",
        format_ratio(result.ratios.get(contender.name)),
        *kernel_cells * kernels,
        "" if contender.absence else format_bytes(contender.peak_bytes),
        format_bytes(result.output_bytes) if ours and not contender.absence else "",
    ]


def _verdict(result: Result) -> str:
    target = result.target
    if target is None:
        return ""
    fraction = "not measured" if result.memory_share is None else f"{result.memory_share:.0%}"
    bounds = [
        target.ratio and f"{target.ratio:g}×",
        target.eager_ratio and f"{target.eager_ratio:g}× eager",
        target.ceiling_share and f"{target.ceiling_share:.0%} of ceiling",
        target.peak_bytes and f"{format_bytes(result.ours.peak_bytes)} of {format_bytes(target.peak_bytes)}",
        target.scratch_bytes
        and f"{format_bytes(result.scratch_bytes)} of {format_bytes(target.scratch_bytes)} beyond outputs",
        target.memory_share and f"{target.memory_share:.0%} of the leanest peer's memory ({fraction})",
    ]
    verdict = {True: "met", False: "missed", None: "unknown"}[result.met]
    if result.met and target.ratio and result.absent_peers:
        verdict += f" without {' or '.join(result.absent_peers)}"
    return f"{', '.join(bound for bound in bounds if bound)}: {verdict}"


def _fraction_of_ceiling(result: Result) -> str:
    if result.ceiling is None or result.ceiling_share is None:
        return "not measured"
    prefix, unit = ("T", 1e12) if result.ceiling >= 1e12 else ("G", 1e9)
    return f"{result.ceiling_share:.0%} of {_figure(result.ceiling / unit)} {prefix}{result.work_unit}/s"


def _time(contender: Measurement) -> str:
    if contender.seconds is None:
        return "disagrees" if contender.disagrees else "not run"
    return _duration(contender.seconds)


def _kernel_time(contender: Measurement) -> str:
    if contender.kernel_seconds is None:
        return ""
    return _duration(contender.kernel_seconds) + "*" * (contender.kernel_timer == PROFILER)


def _duration(seconds: float) -> str:
    return f"{_figure(seconds)} s" if seconds >= 10 else f"{_figure(seconds * 1e3)} ms"


def format_ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{_figure(ratio)}×"


def format_bytes(count: int | None) -> str:
    if count is None:
        return "not measured"
    if count >= 1024 * MIB:
        return f"{count / 1024 / MIB:.1f} GiB"
    return f"{count / MIB:.{0 if count >= 10 * MIB else 1}f} MiB"


def _figure(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
