"""The `mplearn` command. Each subcommand parses its flags, calls one function, and prints."""

import sys
from typing import NoReturn

import typer

from mplearn.cli import (
    authoring,
    check,
    doctor,
    estimate,
    export,
    generate,
    grade,
    learning,
    plan,
    profile,
    run,
    schedule,
    train,
    verify,
)
from mplearn.errors import Error, UsageError

app = typer.Typer(
    help="A course on model parallelism in PyTorch, with a simulator.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(learning.init)
app.command(context_settings=learning.LAB_SETTINGS)(learning.lab)
app.command(context_settings=run.SETTINGS)(run.run)
app.command(context_settings=run.SETTINGS)(verify.verify)
for command in (
    check.check,
    learning.hint,
    learning.progress,
    learning.reset,
    grade.grade,
    train.train,
    export.export,
    generate.generate,
    profile.profile,
    doctor.doctor,
    schedule.schedule,
    estimate.estimate,
    plan.plan,
    authoring.exercises,
    authoring.outputs,
):
    app.command()(command)


def main() -> NoReturn:
    """Exit with 0 for success, 1 for a failed run or check, and 2 for a bad flag or file."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="mplearn", standalone_mode=False))
    except UsageError as error:
        _stop(f"mplearn: {error}", 2)
    except Error as error:
        _stop(f"{type(error).__name__}: {error}", 1)
    except OSError as error:
        _stop(f"mplearn: {error}", 1)
    except typer.Abort:
        _stop("mplearn: interrupted", 130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer does not export its parser's exceptions
            raise
        command = getattr(getattr(error, "ctx", None), "command_path", "mplearn")
        _stop(f"mplearn: {error.format_message().rstrip('.')}. See `{command} --help`.", 2)


def _stop(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
