import typer

from tilefuse.cli.terminal import console, print_table


def check() -> None:
    """Check the outputs and gradients of every back end on this machine against the references.

    Errors are measured against float64. Each row shows the output or gradient closest to its tolerance.
    """
    from tilefuse.check import run_checks

    rows, failures = [], []
    with console(stderr=True).status("checking") as status:
        for result in run_checks():
            backend = " ".join(filter(None, [result.backend, result.instruction_set]))
            where = [result.op, backend, result.device, str(result.dtype).removeprefix("torch.")]
            verdict = "ok" if result.passed else "FAILED"
            rows.append([*where, f"{result.error:.1e}", f"{result.allowed:.1e}", verdict])
            if not result.passed:
                failures.append(f"{', '.join(where)}: {result.message}")
            status.update(f"checking {result.op}")

    print_table(["op", "back end", "device", "dtype", "error", "allowed", ""], rows, ["error", "allowed"])
    print(*failures, f"{len(rows) - len(failures)} of {len(rows)} checks passed.", sep="\n")
    if failures:
        raise typer.Exit(1)
