import json
from typing import Annotated

import typer


def info(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show the versions, the back ends and the instruction set in use."""
    from tilefuse.bench.machine import describe_machine

    machine = describe_machine()
    if as_json:
        print(json.dumps(machine, indent=2))
        return
    in_use, available = machine["instruction_set"], ", ".join(machine["instruction_sets"])
    lines = {
        "versions": ", ".join(f"{name} {number}" for name, number in machine["versions"].items() if number),
        "cpu": f"{machine['cpu']}, {machine['system']}",
        "threads": f"{machine['threads']} in use, of {machine['logical_cpus']} logical CPUs",
        "instruction set": f"{in_use} in use, of {available}" if in_use else "none",
        "huge pages": machine["huge_pages"] or "unknown",
        "gpus": ", ".join(machine["gpus"]) or "none",
    }
    for name, reason in machine["backends"].items():
        forced = " (forced)" if name == machine["forced_backend"] else ""
        lines[f"{name} back end"] = (f"no: {reason}" if reason else "yes") + forced
    width = max(map(len, lines))
    for name, value in lines.items():
        print(f"{name:<{width}}  {value}")
