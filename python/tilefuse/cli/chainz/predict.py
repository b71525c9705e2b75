import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tilefuse.cli.chainz import options, report
from tilefuse.cli.errors import UsageError, as_usage_error, require_extra

_REASONS = 3


def predict(
    model: Annotated[Path, typer.Argument(help="A file from `tilefuse chainz fit`.")],
    table: options.TableFile,
    out: Annotated[
        Path | None, typer.Option(help="A .csv, .tsv or .xlsx file. Default: CSV on the standard output.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(help="A column to copy beside the predictions. Repeat it for more.", metavar="COLUMN"),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add the three columns that moved each prediction most.")
    ] = False,
    escape: Annotated[
        bool,
        typer.Option(help="In CSV, put an apostrophe before text like -ve, which a spreadsheet would run."),
    ] = True,
    text_encoder: Annotated[
        str | None, typer.Option(help="The text encoder's location, if it has moved.")
    ] = None,
    device: Annotated[str, typer.Option(help="For the text encoder: auto, cpu, cuda or cuda:N.")] = "auto",
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
    header: options.Header = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = "utf-8",
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
) -> None:
    """Predict each row of a table. The tail ratio, and the score if the target is there, go to stderr."""
    options.require_packages(table, out)
    from tilefuse.chainzrule.tables import TableModel, writing

    if out is not None:
        options.check_output_file(out, [model, table], overwrite)
        if out.suffix.lower() not in writing.SUFFIXES:
            raise UsageError(f"--out must end in .csv, .tsv or .xlsx; got {out}")
    with as_usage_error(), report.status() as on_stage:
        on_stage("Predicting")
        options.check_device(device)
        reading = options.reading(header, sheet, encoding, separator, decimal, date_order)
        fitted = TableModel.load(model)
        if fitted.report["text_encoder"]:
            require_extra("sentence_transformers")
        typed = [writing.typed_cells] * (out is not None and out.suffix.lower() == ".xlsx")
        frame = fitted._predict(table, keep or (), _REASONS * explain, reading, text_encoder, device, *typed)
        if out is not None:
            writing.write_table(frame, out, escape)
    result = {"rows": len(frame), **frame.attrs}
    if as_json:
        print(json.dumps(result | ({"predictions": frame.to_dict("records")} if out is None else {})))
        return
    if out is None:
        _print_in_utf8(writing.as_text(frame, escape=escape))
    report.print_lines(_summary_lines(result, out), stderr=True)


def _print_in_utf8(text: str) -> None:
    """Writes UTF-8 to a pipe, whose default encoding may lack some of a label's characters."""
    if sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
        sys.stdout.write(text)
    else:
        sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


def _summary_lines(result: dict[str, Any], out: Path | None) -> list[str]:
    rows = f"{result['rows']:,} row{'s' * (result['rows'] != 1)}"
    lines = [*result["notes"], f"Predicted {rows}." if out is None else f"Wrote {rows} to {out}."]
    few = " (too few rows to compare)" if result["rows"] < 100 else ""
    lines.append(f"Tail ratio τ: {result['tau']:.2f} here{few}, {result['training_tau']:.2f} in training.")
    if score := result["score"]:
        model, baseline = (
            ", ".join(map(" ".join, report.format_metrics(score[x]).items())) for x in ("model", "baseline")
        )
        lines.append(f"On the {score['rows']:,} with a target: {model}.")
        lines.append(f"Baseline, {report.baseline_name(score['model'])}: {baseline}.")
    return lines
