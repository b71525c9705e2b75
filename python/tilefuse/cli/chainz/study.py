import json
from pathlib import Path
from typing import Annotated

import typer

from tilefuse.cli.chainz import options, report
from tilefuse.cli.errors import UsageError, as_usage_error, require_extra


def study(
    table: options.TableFile,
    target: options.TargetColumn,
    out: Annotated[Path | None, typer.Option(help="A folder for the tables and plots.")] = None,
    task: Annotated[
        str | None, typer.Option(help="classification or regression. Default: inferred from the target.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="A baseline, such as mlp or xgboost. Repeat it for more. Default: all."),
    ] = None,
    fraction: Annotated[
        list[float] | None,
        typer.Option(help="A fraction of the training rows. Repeatable. Default: 0.05, 0.1, 0.25, 0.5, 1."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="The number of random splits.")] = 6,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="The first split's seed.")] = 0,
    trials: Annotated[int, typer.Option(min=1, help="Tuning trials per model and split.")] = 3,
    device: options.Device = "auto",
    as_json: options.Json = False,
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
) -> None:
    """Compare ChainzRule with other models on a table, with the same splits and tuning budget."""
    options.require_packages(table)
    if task not in (None, "classification", "regression"):
        raise UsageError(f"a study's --task must be classification or regression; got {task}")
    if not all(0 < x <= 1 for x in fraction or ()):
        raise UsageError(f"each --fraction must be above 0 and at most 1; got {fraction}")
    if out is not None and out.exists() and not out.is_dir():
        raise UsageError(f"--out must name a folder; {out} is a file")
    require_extra(*["xgboost"] * (not model or "xgboost" in model), *["matplotlib"] * (out is not None))
    data = options.read_dataset(
        table,
        target,
        task=task,
        kinds={"number": number, "date": date, "category": category, "text": text, "ignored": ignore},
        reading=options.reading(header, sheet, encoding, separator, decimal, date_order),
    )
    from tilefuse.chainzrule.study import MODELS
    from tilefuse.chainzrule.study import study as run_study
    from tilefuse.chainzrule.study.report import prepare_folder
    from tilefuse.chainzrule.study.running import FRACTIONS
    from tilefuse.chainzrule.tables.columns import embedding_columns
    from tilefuse.utils.checks import check_choice

    with as_usage_error():
        options.check_device(device)
        for name in model or ():
            check_choice("--model", name, [x for x in MODELS if MODELS[x].factory(data.target.kind)])
        if out is not None:
            prepare_folder(out)
    if not as_json:
        report.print_table_summary(data.summary())
    with as_usage_error(), report.status() as on_stage:
        X = data.inputs(report.encoder_with_progress(text_encoder, device, on_stage, needed=data.has_text))
        result = run_study(
            X,
            data.targets(),
            task=data.target.kind,
            vectors=embedding_columns(X, data.columns),
            models=["chainzrule", *model] if model else None,
            seeds=range(seed, seed + seeds),
            fractions=fraction or FRACTIONS,
            trials=trials,
            device=device,
            progress=lambda done, total: on_stage(f"Tuned {done} of {total} models"),
        )
    # Printed first, so that a full disk does not lose the work.
    print(json.dumps({"table": data.summary(), **result.to_dict()}) if as_json else f"\n{result}\n")
    if out is not None:
        with as_usage_error():
            result.save(out)
    if not as_json:
        report.print_lines(
            [f"The tables and plots are in {out}." if out else "Nothing was saved; --out saves plots."]
        )
