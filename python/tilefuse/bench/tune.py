"""`tilefuse tune`: times each op's designs, launch settings and plain formula, and records the winners."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tilefuse import backends
from tilefuse.backends.tuning.budget import memory_budget
from tilefuse.backends.tuning.designs import forced_design, recording_choices
from tilefuse.backends.tuning.file import Winners, winners
from tilefuse.backends.tuning.plain import Call
from tilefuse.bench import memory
from tilefuse.bench.cases import select_cases, tuning_grid
from tilefuse.bench.timing import time_steps
from tilefuse.bench.workload import DisagreementError, Step, Workload, explain
from tilefuse.kernels import autotuning
from tilefuse.opinfo.core import Case
from tilefuse.opinfo.core.peers import eager_peer

KERNELS, PLAIN = "kernels", "plain formula"


@dataclass(frozen=True)
class Timer:
    """Takes every measurement, so that a test can replace it with a fake GPU."""

    device: torch.device
    seconds: float = 0.1  # for each contender

    def steps(self, steps: Mapping[str, Step]) -> dict[str, float]:
        """Each step's time in a Python loop, host overhead included, as in training."""
        samples = time_steps(steps, self.device, self.seconds)
        return {name: statistics.median(times) for name, times in samples.items()}

    def launch(self, trial: Any) -> float:
        return autotuning.gpu_seconds(trial)

    def peak_bytes(self, step: Step) -> int | None:
        return memory.peak_bytes(step, self.device)


def timer_for(gpu: torch.device) -> Timer:
    """Makes `gpu` current. Its index is filled in, since results are looked up by a tensor's device."""
    index = torch.cuda.current_device() if gpu.index is None else gpu.index
    torch.cuda.set_device(index)
    return Timer(torch.device("cuda", index))


@dataclass
class Outcome:
    case: Case
    choice: str = KERNELS  # a design's name, KERNELS if there is only one design, or PLAIN
    seconds: dict[str, float] = field(default_factory=dict)  # of KERNELS at their best, and of PLAIN
    notes: list[str] = field(default_factory=list)


def usual_cases(only: Sequence[str] = ()) -> list[Case]:
    """The GPU benchmark's cases, a small one of each op, and a grid for the two most common losses."""
    cases = select_cases("cuda", only=only)
    whole_ops = {case.op for case in cases if not only or case.op in only}
    cases += [case for case in select_cases(quick=True) if case.op in whole_ops]
    cases += [case for case in tuning_grid() if case.op in whole_ops]
    return list({str(case): case for case in cases}.values())


def tune_case(case: Case, timer: Timer, launch_settings: bool = True) -> Outcome:
    """Records the case's winners for the timer's device. What fails or disagrees is noted, and never wins."""
    outcome, stored = Outcome(case), winners(timer.device)
    with case.precision():
        with recording_choices() as seen:
            workload = Workload(case, timer.device)
        calls = [x for x in dict.fromkeys(seen) if isinstance(x, Call)]
        for call in calls:
            stored.record(call.lookup_key, call.sizes, None)  # until the plain formula has won again

        def contender(name: str, context: Callable[[], Any]) -> dict[str, Step]:
            """Our step within the context, if it runs and gives the same results."""
            try:
                with context():
                    step = workload.peer_step(eager_peer(name, case.ours))
            except (DisagreementError, torch.OutOfMemoryError) as error:
                outcome.notes.append(f"{name}: {explain(error)}")
                return {}
            return {name: partial(_within, context, step)}

        for problem, names in [x for x in dict.fromkeys(seen) if not isinstance(x, Call) and len(x[1]) > 1]:
            designs: dict[str, Step] = {}
            for name in names:
                designs |= contender(name, partial(forced_design, name))
            if designs:
                times = timer.steps(designs)
                ranking = sorted(times, key=times.__getitem__)
                stored.record(problem.lookup_key, problem.sizes, ranking)
                outcome.choice = ranking[0]

        if launch_settings:
            found = Winners()
            if contender("launch settings", partial(autotuning.searching, found, timer.launch)):
                stored.update(found)

        steps = {KERNELS: workload.ours} | contender(PLAIN, partial(backends.backend, "reference"))
        outcome.seconds = timer.steps(steps)
        if outcome.seconds.get(PLAIN, torch.inf) < outcome.seconds[KERNELS] and len(calls) == 1:
            peak = timer.peak_bytes(steps[PLAIN])
            scratch = None if peak is None else max(peak - workload.output_bytes, 0)
            # Stored even if over the budget: each call compares `scratch` with its own process's budget.
            stored.record(calls[0].lookup_key, calls[0].sizes, scratch)
            if scratch is not None and scratch <= memory_budget():
                outcome.choice = PLAIN
            else:
                outcome.notes.append(f"{PLAIN}: faster, but past the memory budget")
    return outcome


def _within(context: Callable[[], Any], step: Step) -> Any:
    with context():
        return step()
