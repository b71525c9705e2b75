import sys
from typing import Annotated

import typer

from tilefuse import backends
from tilefuse.cli.errors import UsageError, as_usage_error, require_writable
from tilefuse.cli.terminal import print_table


def tune(
    only: Annotated[
        list[str] | None,
        typer.Argument(metavar="OP[:CASE]", help="As for `tilefuse bench`. Default: all."),
    ] = None,
    device: Annotated[str, typer.Option(help="The GPU: cuda or cuda:N.")] = "cuda",
    launch_settings: Annotated[
        bool,
        typer.Option(help="Also tune block sizes, warps and stages. Compiling them takes most of the time."),
    ] = True,
) -> None:
    """Time each op's kernel designs and plain PyTorch on this GPU, and store the fastest for later calls.

    Results are saved after each case, so an interrupted run keeps them.
    """
    from tilefuse.backends.tuning import file
    from tilefuse.bench.runner import checked_device
    from tilefuse.bench.workload import explain

    if not device.startswith("cuda"):
        raise UsageError(f"--device must be cuda or cuda:N, as only GPU kernels are tuned; got {device!r}")
    with as_usage_error():
        gpu = checked_device(device)
    if reason := backends.unavailable("triton", "cuda"):
        raise UsageError(f"there is nothing to tune: {reason}")
    if backends.forced():
        raise UsageError(f"TILEFUSE_BACKEND forces the {backends.forced()!r} back end: unset it to tune")
    from tilefuse.bench import tune as tuning

    with as_usage_error():
        cases, timer = tuning.usual_cases(only or ()), tuning.timer_for(gpu)
        path = file.path_for(timer.device)
        path.parent.mkdir(parents=True, exist_ok=True)
    require_writable("the tuning file", path)

    rows, notes, failed = [], [], False
    for number, case in enumerate(cases, 1):
        print(f"{number}/{len(cases)} {case}", file=sys.stderr)
        try:
            outcome = tuning.tune_case(case, timer, launch_settings)
        except Exception as error:  # one failing case must not stop the others
            notes.append(f"{case}: {explain(error)}")
            failed |= explain(error) != "out of memory"
            continue
        with as_usage_error():
            file.save(timer.device)
        times = (outcome.seconds.get(name) for name in (tuning.KERNELS, tuning.PLAIN))
        rows.append([str(case), outcome.choice, *(f"{x * 1e3:.3f}" if x else "" for x in times)])
        notes += [f"{case}: {note}" for note in outcome.notes]
    print_table(["case", "choice", "kernels, ms", "plain, ms"], rows, ["kernels, ms", "plain, ms"])
    print(*notes, f"Saved {len(rows)} of {len(cases)} cases in {path}", sep="\n")
    if failed:
        raise typer.Exit(1)
