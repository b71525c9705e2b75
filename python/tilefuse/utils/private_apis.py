"""Every use of a private name of torch or Accelerate, each with a fallback for when the name is gone."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def fresh_accelerate_state() -> Iterator[None]:
    """Sets aside Accelerate's process-wide state, so that a run may choose its own device and precision.

    Without `_shared_state`, runs share the state, and Accelerate itself refuses a change of precision.
    """
    from accelerate.state import AcceleratorState, GradientState, PartialState

    states = [getattr(kind, "_shared_state", {}) for kind in (PartialState, AcceleratorState, GradientState)]
    before = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, old in zip(states, before, strict=True):
            state.clear()
            state.update(old)
