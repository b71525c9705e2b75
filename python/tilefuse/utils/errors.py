"""Errors that the command tells apart without importing the code that raises them."""


class WorkerDiedError(RuntimeError):
    """A process that decodes images has ended."""

    CAUSE = "a data worker was killed, perhaps for lack of memory"
