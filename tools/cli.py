"""The `metaloom` command. Heavy imports stay inside the commands, so that it starts at once."""

import sys

import typer

from metaloom.datasets.errors import InputError, RunError, printable
from metaloom.tools.data.commands import app as data_commands

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(data_commands, name="data")


def main() -> None:
    try:
        app(prog_name="metaloom")
    except (InputError, RunError) as error:
        for line in str(error).splitlines():
            print(f"error: {printable(line)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
