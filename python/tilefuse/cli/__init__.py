"""The command line. Each command has a module, and defers its heavy imports until it runs."""

import io
import sys
from collections.abc import Sequence

from tilefuse.cli.errors import UsageError, require_extra
from tilefuse.utils.errors import WorkerDiedError
from tilefuse.utils.extras import MissingExtraError, train_extra


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 0 on success, 1 on a failure, 2 on a usage error.

    It is 3 if a data worker was killed.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # do not crash if the encoding lacks × or →
    try:
        require_extra("typer", "rich")
        with train_extra():
            from tilefuse.cli.app import app

            return app(list(arguments) or ["--help"], prog_name="tilefuse", standalone_mode=False) or 0
    except (UsageError, MissingExtraError) as refusal:
        message = str(refusal)
    except WorkerDiedError as error:
        print(f"tilefuse: {error}", file=sys.stderr)
        return 3
    except Exception as error:
        # A usage error. Its class is click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
    print(f"tilefuse: {message}", file=sys.stderr)
    return 2
