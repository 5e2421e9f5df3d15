"""Writes the tables of docs/config.md from the docstrings under the config's fields.

    python -m scripts.config_docs

A line ``<!-- keys: SECTION -->`` in the page is followed by that section's table, which this script replaces. All other
text is written by hand. The docstrings are read from the source here, so that loading a config never pays for them.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from k3train.config import Config
from k3train.config.errors import sections_in

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
_TABLE = re.compile(r"^<!-- keys: (?P<key>[\w.]+) -->\n(?:\|.*\n)*", re.MULTILINE)


def sections(parent: type[BaseModel] = Config, prefix: str = "") -> dict[str, type[BaseModel]]:
    """Returns the class of every section by its dotted key. For a list, it is the class of the items."""
    found = {}
    for name, field in parent.model_fields.items():
        for section in sections_in(field.annotation):
            found[prefix + name] = section
            found |= sections(section, f"{prefix}{name}.")
    return found


def descriptions(section: type[BaseModel]) -> dict[str, str]:
    """Returns the docstring under each field as one line. Raises `ValueError` if a field has none."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    found = {}
    for field, following in itertools.pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            found[field.target.id] = " ".join(ast.literal_eval(following.value).split())
    if missing := [name for name in section.model_fields if not found.get(name)]:
        raise ValueError(f"{section.__name__} needs a docstring under each of these fields: {', '.join(missing)}")
    return found


def table(section: type[BaseModel]) -> str:
    """Returns a section's fields as a Markdown table. A set of choices is listed at the first field that has it."""
    texts = descriptions(section)
    rows = ["| Key | Default | Description |", "|---|---|---|"]
    listed_choices = set()
    for name, field in section.model_fields.items():
        text = texts[name].replace("|", r"\|")
        choices = tuple(_choices(field.annotation))
        if choices and choices not in listed_choices:
            listed_choices.add(choices)
            text += f" Values: {', '.join(map(_format_value, choices))}."
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        rows.append(f"| `{field.alias or name}` | {_format_value(default)} | {text} |".replace("|  |", "| |"))
    return "\n".join(rows) + "\n"


def render(page: str) -> str:
    """Returns the page with all of its tables up to date. Raises `ValueError` if a section has no place in it."""
    by_key = sections()
    keys = [match["key"] for match in _TABLE.finditer(page)]
    if unknown := [key for key in keys if key not in by_key]:
        raise ValueError(f"the config has no section {unknown[0]}, so remove its table from {PAGE.name}")
    shown = {by_key[key] for key in keys}  # Keys that share a class share its table.
    if missing := [key for key, section in by_key.items() if section not in shown]:
        raise ValueError(f"{PAGE.name} needs a line <!-- keys: {missing[0]} --> where that section's table belongs")
    return _TABLE.sub(lambda match: f"<!-- keys: {match['key']} -->\n{table(by_key[match['key']])}", page)


def _choices(annotation: Any) -> Iterator[str]:
    """Yields the values of each `Literal` in a field's type."""
    if typing.get_origin(annotation) is typing.Literal:
        yield from typing.get_args(annotation)
    else:
        for argument in typing.get_args(annotation):
            yield from _choices(argument)


def _format_value(value: Any) -> str:
    """Returns a value as a user would write it, or nothing if it is unset, empty or a section."""
    if value in (None, (), {}) or isinstance(value, BaseModel):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return f"`{value}`"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, float):
        return f"{value:g}".replace("e-0", "e-")
    return str(value)


def main() -> None:
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
