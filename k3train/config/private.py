"""Says which settings may hold a secret, and swaps their values for markers wherever others can read them.

A marker looks like ``<private:5f0c19ab>``. It is random, so it says nothing about its value. Within a run, one value
always has the same marker. `private_file.py` stores the values.
"""

from __future__ import annotations

import functools
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from k3train.config.deferred import MARKER, is_deferred, map_texts, variables_in
from k3train.config.plugins import PLUGIN_KEYS
from k3train.config.secrets import without_credentials

# Shell text, in which ${NAME} belongs to the shell.
SHELL_KEYS = ("slurm.setup", "slurm.options", "slurm.srun_options", "benchmarks.slurm.options")
# Mappings whose keys the user chooses, and the schema therefore does not know.
OPTION_KEYS = (
    "slurm.options",
    "slurm.srun_options",
    "benchmarks.slurm.options",
    "rl.tasks.options",
    "judge.options",
    *(f"{key}.options" for key in PLUGIN_KEYS),
)
# Settings whose contents the schema cannot judge, so that all their literal text is private.
FREE_FORM_KEYS = (*OPTION_KEYS, "slurm.setup", "judge.instructions")
URI_KEYS = ("mlflow.uri", "judge.url", "alerts.webhook")


def without_indices(key: str) -> str:
    """Returns a dotted key without its list indices: ``rl.tasks.0.path`` gives ``rl.tasks.path``."""
    return ".".join(part for part in key.split(".") if not part.isdigit())


def lies_under(key: str, keys: tuple[str, ...]) -> bool:
    """Whether `key` is one of `keys` or is inside one, ignoring list indices."""
    return f"{without_indices(key)}.".startswith(tuple(f"{each}." for each in keys))


def is_sensitive(key: str) -> bool:
    """Whether a setting may hold a secret. Its variables are then saved by name, and no error quotes it."""
    return lies_under(key, FREE_FORM_KEYS + URI_KEYS)


@functools.cache
def new_marker(value: str) -> str:
    """Returns a random marker, the same one for the same value throughout this process."""
    return f"<private:{uuid.uuid4().hex[:8]}>"


def concealed(key: str, value: Any, marker_of: Callable[[str], str]) -> Any:
    """Returns a setting with ``marker_of(text)`` in place of each private value. The key "" takes a whole config."""

    def conceal(name: str, text: str) -> str:
        if name == "mlflow.uri":
            # The server's address stays readable. Only the query or fragment is hidden.
            address, *query = re.split(r"([?#])", without_credentials(text), maxsplit=1)
            return address + query[0] + _marked(query[1], marker_of) if query else address
        is_private = lies_under(name, FREE_FORM_KEYS) or (name == "alerts.webhook" and is_deferred(text))
        return _marked(text, marker_of) if is_private else text

    return map_texts(key, value, conceal)


def revealed(values: dict[str, Any], private: Mapping[str, str]) -> dict[str, Any]:
    """Returns a config's values with each marker that `private` knows replaced by its value. Other markers stay."""

    def reveal(key: str, text: str) -> str:
        return MARKER.sub(lambda match: private.get(match[0], match[0]), text) if is_sensitive(key) else text

    return map_texts("", values, reveal)


def private_values(key: str, value: Any) -> list[str]:
    """Returns the strings that `concealed` would replace."""
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    concealed(key, value, note)
    return found


def _marked(text: str, marker_of: Callable[[str], str]) -> str:
    """Replaces each literal part of the text by a marker.

    The names of variables stay, so that a reader sees what the run needs. A variable with a default is hidden, since
    the default may be a secret.
    """
    if text.lower() in ("true", "false"):
        return text
    kept = [match.span() for match in MARKER.finditer(text)]
    kept += [match.span("written") for match in variables_in(text) if match["default"] is None]
    parts = []
    position = 0
    for start, end in [*sorted(kept), (len(text), len(text))]:
        literal = text[position:start]
        parts += [marker_of(literal) if literal.strip() else literal, text[start:end]]
        position = end
    return "".join(parts)
