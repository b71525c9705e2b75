import json
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer
from typer.core import TyperCommand

from tilefuse.cli.errors import (
    UsageError,
    as_usage_error,
    require_extra,
    require_image_path,
    require_writable,
)
from tilefuse.cli.terminal import console, print_table

if TYPE_CHECKING:
    from tilefuse.bench import Result


class BenchCommand(TyperCommand):
    """Hands `bench train ...` to `bench_train`. A group of commands could not also take `bench OP ...`."""

    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
        if args[:1] != ["train"]:
            return super().make_context(info_name, args, parent, **extra)
        app = typer.Typer(add_completion=False, rich_markup_mode="markdown")
        app.command()(bench_train)
        return typer.main.get_command(app).make_context(f"{info_name} train", args[1:], parent, **extra)


def bench(
    only: Annotated[
        list[str] | None,
        typer.Argument(metavar="OP[:CASE]", help="Such as `nt_xent` or `nt_xent:B=256`. Default: all."),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu (float32) or cuda (mostly bfloat16).")] = "cpu",
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: PyTorch's.")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Run one small case per op, with no speed target.")
    ] = False,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Skip torch.compile.")] = False,
    default_allocator: Annotated[
        bool,
        typer.Option(
            "--default-allocator",
            help="Run the baselines with PyTorch's default allocator, which maps new pages each step.",
        ),
    ] = False,
    seconds: Annotated[
        float | None,
        typer.Option(help="Seconds to time each implementation. Default: 2, or 0.2 with --quick."),
    ] = None,
    list_cases: Annotated[bool, typer.Option("--list", help="List the cases and exit.")] = False,
    saved: Annotated[
        Path | None, typer.Option("--from", help="Show the results saved in this JSON file.")
    ] = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="Save the results as JSON.")] = None,
    markdown_path: Annotated[Path | None, typer.Option("--markdown", help="Save Markdown tables.")] = None,
    plot_path: Annotated[Path | None, typer.Option("--plot", help="Save a plot of speed and memory.")] = None,
) -> None:
    """Measure each op's time and memory against eager PyTorch, torch.compile and other baselines.

    The exit status is 1 if an op fails or disagrees with a baseline. A missed speed target is not a failure.

    `tilefuse bench train` times whole training runs instead, and has its own `--help`.
    """
    from tilefuse.bench import load_report, markdown, report, run_cases, select_cases
    from tilefuse.bench.reports import caption, results_of
    from tilefuse.bench.runner import checked_device

    run_options = only, device != "cpu", threads, quick, no_compile, default_allocator, seconds, list_cases
    if saved and any(run_options):
        raise UsageError("--from shows a whole saved run, and takes only --json, --markdown and --plot")
    if "train" in (only or ()):
        raise UsageError("train must come straight after bench: tilefuse bench train [CASE] [OPTIONS]")
    _check_seconds(seconds)
    if threads and threads > (os.cpu_count() or threads):
        raise UsageError(f"--threads is {threads}, but this machine has {os.cpu_count()} logical CPUs")
    _check_files(saved, json_path, markdown_path, plot_path)
    with as_usage_error():
        cases = select_cases(checked_device(device).type, only=only or (), quick=quick)
        run = load_report(saved) if saved else None
    if list_cases:
        print(*(f"{case.op}:{case.name}" for case in cases), sep="\n")
        return

    if run is None:
        if threads:
            torch.set_num_threads(threads)
        results = run_cases(
            device,
            only=only or (),
            quick=quick,
            compiled=not no_compile,
            seconds=seconds,
            keep_pages=not default_allocator,
            # No spinner: its thread would compete with the timed code.
            on_start=lambda case: print(f"{cases.index(case) + 1}/{len(cases)} {case}", file=sys.stderr),
        )
        run = report(results)

    # Save before printing, so that a closed pipe cannot lose a long run.
    if json_path:
        _save_json(run, json_path)
    if markdown_path:
        markdown_path.write_text(markdown(run), encoding="utf-8")
    if plot_path:
        from tilefuse.bench.plot import save_plot

        save_plot(run, plot_path)
    results = results_of(run)
    _print(results, caption(run))
    if any(result.faulty for result in results):
        raise typer.Exit(1)


def bench_train(
    only: Annotated[
        list[str] | None,
        typer.Argument(metavar="CASE", help="simclr, dino, mae or prototypes. Default: all."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="A folder of JPEG files. Default: generated ones of 500×375.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu (small encoders) or cuda (the papers').")] = "cpu",
    precision: Annotated[str, typer.Option(help="auto, fp32 or bf16, for every contender.")] = "auto",
    quick: Annotated[
        bool, typer.Option("--quick", help="Take a few steps of each case, with no compiling and no target.")
    ] = False,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="On a GPU, compile neither side.")] = False,
    seconds: Annotated[
        float | None,
        typer.Option(help="Seconds to time a contender in a round. Default: 1.5 on a CPU, 10 on a GPU."),
    ] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Default: 2, or 1 with --quick.")] = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="Save the results as JSON.")] = None,
    markdown_path: Annotated[Path | None, typer.Option("--markdown", help="Save Markdown tables.")] = None,
) -> None:
    """Time training from JPEG files beside lightly's recipes, and split a step into its parts.

    The exit status is 1 if a contender fails. A missed speed target is not a failure.
    """
    from tilefuse.bench.runner import checked_device
    from tilefuse.utils.checks import check_choice
    from tilefuse.utils.devices import has_fast_bfloat16

    _check_seconds(seconds)
    _check_files(None, json_path, markdown_path, None)
    require_extra("PIL", "accelerate", "matplotlib", "tensorboard", "timm")
    from tilefuse.bench.train import runner, tables
    from tilefuse.bench.train.cases import select_cases

    with as_usage_error():
        check_choice("--precision", precision, ("auto", "fp32", "bf16"))
        chosen = checked_device(device)
        cases, on_gpu = select_cases(chosen.type, only or (), quick), chosen.type == "cuda"
        options = runner.Options(
            device=chosen,
            precision=precision if precision != "auto" else "bf16" if has_fast_bfloat16(chosen) else "fp32",
            seconds=seconds or (10 if on_gpu else 1.5) / (10 if quick else 1),
            rounds=rounds or (1 if quick else 2),
            compile=on_gpu and not (quick or no_compile),
            quick=quick,
            data=data and data.expanduser(),
        )
        # Saved after each case, so that a run that is stopped keeps those that are done.
        for report in runner.run_cases(cases, options, lambda line: print(line, file=sys.stderr)):
            if json_path:
                _save_json(report, json_path)
            if markdown_path:
                markdown_path.write_text(tables.markdown(report), encoding="utf-8")
    for table in tables.tables(report):
        print_table(table.header, table.rows, tables.FIGURES)
    console().print(tables.caption(report), *tables.notes(report), sep="\n")
    if tables.failures(report):
        raise typer.Exit(1)


def _check_seconds(seconds: float | None) -> None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise UsageError(f"--seconds must be positive and finite; got {seconds}")


def _save_json(report: object, path: Path) -> None:
    path.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _check_files(
    saved: Path | None, json_path: Path | None, markdown: Path | None, plot: Path | None
) -> None:
    options: dict[str, str] = {}
    for option, path in {
        "--from": saved,
        "--json": json_path,
        "--markdown": markdown,
        "--plot": plot,
    }.items():
        if path is None:
            continue
        if (earlier := options.setdefault(os.path.realpath(path), option)) != option:
            raise UsageError(f"{option} would overwrite {path}, which is also given to {earlier}")
        if option != "--from":
            (require_image_path if option == "--plot" else require_writable)(option, path)


def _print(results: "list[Result]", caption: str) -> None:
    from tilefuse.bench import tables

    # The summary comes last, so that it stays on screen.
    for table in (tables.details(results), tables.summary(results)):
        print_table(table.header, table.rows, tables.FIGURES)
    console().print(caption, tables.LEGEND, *tables.notes(results), sep="\n")
