"""Arguments that several commands take, and the functions with which all of them print."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from k3train.cli.render.table import table

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a recipe that 'k3 config' lists.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=100.")]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]
Step = Annotated[int | None, typer.Option(help="The checkpoint's step. By default, the newest.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def group(help: str) -> typer.Typer:
    """Returns a group of subcommands, with plain help text and plain tracebacks."""
    return typer.Typer(
        help=help, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )


def say(text: str) -> None:
    """Prints to stdout, with control characters escaped."""
    from k3train.monitoring.format import printable

    print(printable(text), flush=True)


def inform(text: str) -> None:
    """Prints to stderr, with control characters escaped."""
    from k3train.monitoring.format import printable

    print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    inform(f"warning: {text}")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]], *, right: Collection[int] = ()) -> None:
    say("\n".join(table(rows, right=right)))


def print_fields(fields: Mapping[str, object]) -> None:
    """Prints names and values in two columns. A field whose value is None is left out."""
    print_table((name, value) for name, value in fields.items() if value is not None)


def shell_path(path: str | os.PathLike[str]) -> str:
    """Returns a path as the user would type it: quoted, and relative if it lies under the working directory."""
    relative = os.path.relpath(path)
    return shlex.quote(os.fspath(path) if relative.startswith("..") else relative)


@contextmanager
def byte_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar if stderr is a terminal. Yields a function that takes the number of bytes done so far."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
