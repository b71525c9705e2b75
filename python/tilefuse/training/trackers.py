"""Sends a run's metrics to Weights & Biases or MLflow, through Accelerate's trackers."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from accelerate.tracking import MLflowTracker, WandBTracker

from tilefuse.utils.extras import train_extra
from tilefuse.utils.printing import first_line

PROJECT = "tilefuse"  # unless WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME names another


class Trackers:
    """`ids` are the run's in each service, so that a resumed run goes on there. Only rank 0 has trackers."""

    def __init__(self, ids: dict[str, str], say: Callable[[str], None]) -> None:
        self.ids, self.say = dict(ids), say
        self._active: dict[str, Any] = {}

    def start(self, services: Iterable[str], name: str, config: dict[str, Any]) -> dict[str, str]:
        for service in services:
            with train_extra():
                importlib.import_module(service)
            known = self.ids.get(service)
            try:
                if service == "wandb":
                    project = os.environ.get("WANDB_PROJECT", PROJECT)
                    tracker = WandBTracker(project, name=name, id=known, resume="allow" if known else None)
                else:
                    tracker = MLflowTracker(PROJECT, run_id=known, run_name=name)
                tracker.start()
                self._active[service] = tracker
                if known is None:  # MLflow refuses to change a value, as extending a run would
                    tracker.store_init_configuration(config)
            except Exception as error:  # each client has its own errors
                raise ValueError(f"cannot log to {service}: {first_line(error)}") from error
            self.ids[service] = tracker.tracker.id if service == "wandb" else tracker.tracker.info.run_id
        return self.ids

    def log(self, values: dict[str, float], step: int) -> None:
        for service, tracker in list(self._active.items()):
            with self._surviving(service):
                tracker.log(values, step=step)

    def close(self) -> None:
        for service, tracker in list(self._active.items()):
            with self._surviving(service):
                tracker.finish()

    @contextlib.contextmanager
    def _surviving(self, service: str) -> Iterator[None]:
        """A service that is down must not end the training. It is not tried again."""
        try:
            yield
        except Exception as error:
            self.say(f"No longer logging to {service}: {first_line(error)}")
            with contextlib.suppress(Exception):
                self._active.pop(service).finish()
