import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from tilefuse.cli.chainz import options, report
from tilefuse.cli.errors import UsageError, as_usage_error, require_image_path
from tilefuse.cli.terminal import option, print_table


def fit(
    table: options.TableFile,
    target: options.TargetColumn,
    out: Annotated[Path, typer.Option(help="Where to save the model.")],
    task: Annotated[
        str | None,
        typer.Option(help="classification, regression or ordinal. Default: inferred from the target."),
    ] = None,
    order: Annotated[
        list[str] | None, typer.Option(help="An ordinal target's classes, lowest first: low,medium,high.")
    ] = None,
    holdout: Annotated[
        float, typer.Option(help="The fraction of rows held out for scoring. 0 skips scoring.")
    ] = 0.2,
    group: Annotated[
        str | None, typer.Option(help="Hold out whole groups, such as patients.", metavar="COLUMN")
    ] = None,
    time: Annotated[str | None, typer.Option(help="Hold out the latest rows.", metavar="COLUMN")] = None,
    weight: Annotated[
        str | None, typer.Option(help="The rows' weights in training.", metavar="COLUMN")
    ] = None,
    class_weight: Annotated[
        str | None, typer.Option(help="balanced gives each class the same total weight.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the leading columns in this image file.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the split and the training.")] = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
    number: options.Numbers = None,
    date: options.Dates = None,
    category: options.Categories = None,
    text: options.Texts = None,
    ignore: options.Ignored = None,
    text_encoder: options.Encoder = None,
    header: options.Header = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = "utf-8",
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    date_order: options.DateOrder = None,
    hidden: Annotated[str | None, option("Network", "Hidden layer widths, such as 64,64.")] = None,
    estimators: Annotated[
        int | None, option("Network", "Networks to average. The paper has 1.", min=1, max=64)
    ] = None,
    bins: Annotated[
        int | None, option("Network", "Bins of a numeric column. The paper has 1.", min=1, max=256)
    ] = None,
    dreg: Annotated[
        float | None, option("Network", "Weight of the Jacobian penalty (DREG). 0 turns it off.")
    ] = None,
    learning_rate: Annotated[float | None, option("Network", "AdamW's learning rate.")] = None,
    weight_decay: Annotated[float | None, option("Network", "AdamW's weight decay.")] = None,
    batch_size: Annotated[int | None, option("Network", "Rows per step.", min=1)] = None,
    epochs: Annotated[int | None, option("Network", "Maximum number of epochs.", min=1)] = None,
    patience: Annotated[int | None, option("Network", "Early stopping patience, in epochs.", min=1)] = None,
) -> None:
    """Fit a model to a table, score it on held-out rows, and save it."""
    options.require_packages(table)
    if out.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".parquet"):
        raise UsageError(
            f"--out is the model's file, and {out} names a table; try {out.with_suffix('.model')}"
        )
    options.check_output_file(out, [table], overwrite)
    if plot is not None:
        if os.path.realpath(plot) == os.path.realpath(out):
            raise UsageError("--plot and --out must name different files")
        if plot.exists() and not overwrite:
            raise UsageError(f"--plot: {plot} exists; name another file, or give --overwrite")
        require_image_path("--plot", plot)
    given = {
        "n_estimators": estimators,
        "n_bins": bins,
        "class_weight": class_weight,
        "hidden_layer_sizes": _parse_widths(hidden),
        "dreg": dreg,
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "batch_size": batch_size,
        "max_epochs": epochs,
        "patience": patience,
        "device": device,
    }
    with as_usage_error():
        options.check_device(device)
    data = options.read_dataset(
        table,
        target,
        task=task,
        order=order or (),
        kinds={"number": number, "date": date, "category": category, "text": text, "ignored": ignore},
        roles={"--group": group, "--time": time, "--weight": weight},
        reading=options.reading(header, sheet, encoding, separator, decimal, date_order),
    )
    if not as_json:
        report.print_table_summary(data.summary())
    printed_notes = len(data.table.notes)
    from tilefuse.chainzrule.tables.model import fit_model

    with as_usage_error(), report.status() as on_stage:
        encoder = report.encoder_with_progress(text_encoder, device, on_stage, needed=data.has_text)
        model = fit_model(
            data, encoder, holdout, seed, {k: x for k, x in given.items() if x is not None}, on_stage
        )
        model.save(out)
        if plot is not None:
            from tilefuse.pictures.importances import importances_figure

            importances_figure(model.report["importances"], data.target.name).savefig(plot, dpi=150)
    if as_json:
        print(json.dumps(model.report))
    else:
        _print_result(model.report, out)
        report.print_lines(model.report["notes"][printed_notes:])


def _parse_widths(hidden: str | None) -> list[int] | None:
    if hidden is None:
        return None
    widths = [x.strip() for x in hidden.split(",")]
    if not all(x.isdecimal() and 0 < int(x) <= 8192 for x in widths):
        raise UsageError(f"--hidden must list widths from 1 to 8192, such as 64,64; got {hidden!r}")
    return [int(x) for x in widths]


def _print_result(result: dict[str, Any], out: Path) -> None:
    lines = [f"Texts went through {result['text_encoder']}."] if result["text_encoder"] else []
    if held_out := result["held_out"]:
        model, baseline = (
            report.format_metrics(held_out["model"]),
            report.format_metrics(held_out["baseline"]),
        )
        rows = [
            ("ChainzRule", *model.values(), f"{held_out['tau']:.2f}"),
            (report.baseline_name(held_out["model"]), *baseline.values(), ""),
        ]
        print_table((f"on {held_out['rows']:,} held-out rows", *model, "τ"), rows, numeric=(*model, "τ"))
        report.print_confusion(held_out.get("confusion"), result["classes"])
        if interval := held_out["accuracy_interval"]:
            lines.append("The accuracy's 95% interval is {:.1f} to {:.1f}%.".format(*interval))
        primary = next(iter(held_out["model"]))
        if (
            held_out["model"][primary] is not None
            and held_out["model"][primary] <= held_out["baseline"][primary]
        ):
            lines.append(f"In {report.METRICS[primary][0]}, the model does no better than the baseline.")
    else:
        lines.append("No rows were held out, so there is no score.")
    report.print_importances(result["importances"])
    report.print_lines(
        [
            *lines,
            f"Saved {out}, fitted to all {result['rows']:,} rows. Tail ratio τ on them: {result['tau']:.2f}.",
        ]
    )
