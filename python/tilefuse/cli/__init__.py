"""The command line. Each command is a module here, and imports what its work needs only when it runs."""

import io
import sys
from collections.abc import Sequence

from tilefuse.cli.refusals import RefusalError, require_extra
from tilefuse.utils.extras import MissingExtraError, train_extra


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 1 if it found a fault, 2 if it could not start."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an encoding without × or → must not end a run
    try:
        require_extra("typer", "rich")
        with train_extra():
            from tilefuse.cli.app import app

            return app(list(arguments) or ["--help"], prog_name="tilefuse", standalone_mode=False) or 0
    except (RefusalError, MissingExtraError) as refusal:
        message = str(refusal)
    except Exception as error:
        # A usage error. Its class is click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
    print(f"tilefuse: {message}", file=sys.stderr)
    return 2
