"""Arguments that several commands take, and ways to print."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a recipe that 'k3 config' lists.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=100.")]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")]
Step = Annotated[int | None, typer.Option(help="The checkpoint's step. By default, the newest.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def group(help: str) -> typer.Typer:
    return typer.Typer(
        help=help, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )


def say(text: str) -> None:
    from k3train.monitoring.format import printable

    print(printable(text), flush=True)


def warn(text: str) -> None:
    from k3train.monitoring.format import printable

    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_rows(rows: Mapping[str, object]) -> None:
    """Names and values in two columns. A row with no value is left out."""
    width = max(map(len, rows))
    say("\n".join(f"{name:<{width}}  {value}" for name, value in rows.items() if value is not None))


def typed(path: str | os.PathLike[str]) -> str:
    """A path as the user would type it from here."""
    relative = os.path.relpath(path)
    return shlex.quote(os.fspath(path) if relative.startswith("..") else relative)


@contextmanager
def byte_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and nothing otherwise. The call takes the bytes that are done."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
