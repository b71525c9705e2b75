"""A training report as tables of text."""

from typing import Any

from tilefuse.bench.tables import Table, format_bytes, format_ratio, markdown_table
from tilefuse.bench.train.cases import BUSY_TARGET
from tilefuse.bench.train.runner import CACHED, COMPILED, LIGHTLY, OURS
from tilefuse.bench.train.split import PARTS

Report = dict[str, Any]
FIGURES = {"images/s", "range", "ratio", "GPU busy", "step, ms", "largest batch", "its peak", *PARTS}


def tables(report: Report) -> list[Table]:
    return [table for table in (_speeds(report), _splits(report), _batches(report)) if table.rows]


def markdown(report: Report) -> str:
    parts = [caption(report), *(markdown_table(table, FIGURES) for table in tables(report)), *notes(report)]
    return "\n\n".join(parts) + "\n"


def caption(report: Report) -> str:
    machine, data = report["machine"], report["data"]
    hardware = f"{report['cores']} cores of {machine['cpu']}"
    if report["device"] != "cpu":
        hardware = f"{report['device']} with {hardware}, {'' if report['compile'] else 'not '}compiled"
    versions = [f"{x} {machine['versions'][x]}" for x in ("torch", "lightly") if machine["versions"][x]]
    return (
        f"Training in {report['precision']} on {hardware}, with {' and '.join(versions)}, from "
        f"{data['files']} JPEG files ({data['source']}) of {data['mean_bytes'] / 1000:.0f} kB on average."
    )


def notes(report: Report) -> list[str]:
    lines = [
        f"A speed is the median over rounds ({report['rounds']} of at least {report['seconds']:g} s). "
        "A ratio is over lightly's fastest row, which decodes every file that it reads; a cached row reads "
        "pixels that were decoded beforehand.",
        "The parts of a step are medians in ms, from steps apart from the timed ones. Data is the wait for a "
        "batch; on a CPU, the workers' decoding also slows the other parts. Loss runs from the head's output "
        "until that output's gradient is ready, and encoder is the rest of both passes. Reference ops are "
        "the plain PyTorch formulas, in place of the fused ops in both passes.",
    ]
    if report["quick"]:
        lines.append("A quick run shows that everything works. Its figures are too rough to quote.")
    if not report["lightly"]:
        lines.append("lightly is not installed, so its recipes were skipped.")
    for case in report["cases"]:
        if reason := case.get("memory", {}).get("skipped"):
            budget = format_bytes(case["memory"]["budget_bytes"])
            lines.append(f"{case['name']}: the largest batch in {budget} was not searched for: {reason}.")
    return lines + failures(report)


def failures(report: Report) -> list[str]:
    return [
        f"{case['name']}: {name} failed: {record['error']}"
        for case in report["cases"]
        for section in (case, case.get("memory", {}))
        for name, record in section.get("contenders", {}).items()
        if "error" in record
    ]


def _speeds(report: Report) -> Table:
    header = ["contender", "images/s", "range", "ratio"]
    header += [] if report["device"] == "cpu" else ["GPU busy", "targets"]
    rows = []
    for case in report["cases"]:
        rows.append([_title(case)])
        timed = {name: record for name, record in case["contenders"].items() if "error" not in record}
        peer = max((timed[x]["images_per_second"] for x in (LIGHTLY, COMPILED) if x in timed), default=None)
        for name, record in case["contenders"].items():
            if name not in timed:
                rows.append([name, "failed", *[""] * (len(header) - 2)])
                continue
            speed, busy, is_ours = record["images_per_second"], record["gpu_busy"], name in (OURS, CACHED)
            ratio = speed / peer if peer and is_ours else None
            row = [
                name if is_ours else f"{name} (workers {record['workers']}, threads {record['threads']})",
                f"{speed:.0f}",
                f"{min(record['rounds']):.0f}–{max(record['rounds']):.0f}",
                format_ratio(ratio),
                "" if busy is None else f"{busy:.0%}",
                _verdicts(case["target"], ratio, busy) if name == OURS and case["target"] else "",
            ]
            rows.append(row[: len(header)])
    return Table(header, rows)


def _title(case: dict[str, Any]) -> str:
    settings = case["settings"]
    title = (
        f"{case['name']}: {settings['encoder']}, {settings['image_size']} pixels, B={settings['batch_size']}"
    )
    return title + (f", K={settings['prototypes']}" if "prototypes" in settings else "")


def _verdicts(target: float, ratio: float | None, busy: float | None) -> str:
    def verdict(value: float | None, least: float) -> str:
        return "not measured" if value is None else "met" if value >= least else "missed"

    return f"{target:g}×: {verdict(ratio, target)}; {BUSY_TARGET:.0%} busy: {verdict(busy, BUSY_TARGET)}"


def _splits(report: Report) -> Table:
    rows = []
    for case in report["cases"]:
        for name, record in case["contenders"].items():
            for ops, split in record.get("splits", {}).items():
                seconds = [*(split[part] for part in PARTS), sum(split.values())]
                label = name if ops == "fused" else f"{name}, reference ops"
                rows.append([case["name"], label, *(f"{1000 * x:.1f}" for x in seconds)])
    return Table(["case", "contender", *PARTS, "step, ms"], rows)


def _batches(report: Report) -> Table:
    rows = []
    for case in report["cases"]:
        for name, record in case.get("memory", {}).get("contenders", {}).items():
            if "error" not in record:
                size, too_large = record["batch_size"], record["too_large"]
                rows.append(
                    [
                        case["name"],
                        name,
                        format_bytes(case["memory"]["budget_bytes"]),
                        str(size or "none"),
                        format_bytes(record["peak_bytes"]) if size else "",
                        str(too_large or "none tried"),
                    ]
                )
    return Table(["case", "contender", "memory", "largest batch", "its peak", "too large"], rows)
