"""The `poolq` command."""

import errno
import io
import os
import sys
import warnings
from functools import cache
from importlib import import_module
from typing import Any

import click

from poolq import __version__
from poolq.cli import options
from poolq.cli.display.terminal import say
from poolq_shared.errors import PoolqError

# Each command and its module, which loads on use to keep a small job's start short.
_MODULES = {
    name: module
    for module, names in {
        "run": ("run", "submit"),
        "worker": ("worker", "devices"),
        "plan": ("plan",),
        "status": ("status", "metrics", "health"),
        "batches": ("wait", "cancel", "retry"),
    }.items()
    for name in names
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for name in [cmd_name] if cmd_name in _MODULES else _MODULES:  # All, to suggest one.
            self.add_command(getattr(import_module(f"poolq.cli.commands.{_MODULES[name]}"), name))
        return super().get_command(ctx, cmd_name)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            options.note_repeats(command, rest)
        return name, command, rest


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def poolq() -> None:
    """Pool tensors in bulk, on CPUs and GPUs.

    Exit status: 0 all jobs OK, 1 some failed, 2 wrong usage, 130 interrupted.
    """


@cache
def _warn_once(text: str) -> None:
    say(f"Warning: {text}.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its locale may lack a name's letters.
    warnings.showwarning = lambda message, *_, **__: _warn_once(str(message))
    try:
        code = poolq.main(prog_name="poolq", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except click.Abort:
        if sys.argv[1:2] in (["run"], ["submit"]):
            say("Interrupted, and the rest is cancelled. The same command resumes it.")
        code = 130
    except PoolqError as error:
        say(error)
        code = 1
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EPIPE):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or leaving would retry.
        if error.errno != errno.EPIPE:
            say(f"{error.filename or 'The output'} cannot be written: {error.strerror}.")
        code = 1
    sys.exit(code)
