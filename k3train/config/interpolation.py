"""Expands the ``${…}`` in a config's values.

A *sensitive* setting is one that may hold a secret, such as a URI or a plugin's options (see `private.is_sensitive`).
Its environment variables must be saved by name and never by value, also when a reference copies them elsewhere. So:

1. Each ``${oc.env:…}`` is put between sentinel characters, the "brackets", which hide it from OmegaConf. A variable in
   a sensitive setting gets a different opening bracket, which marks it as tainted wherever it is copied.
2. OmegaConf follows the references to other settings.
3. In a sensitive setting, each variable is turned back into ``${oc.env:…}``. In any other it is filled in, or refused
   if it is tainted.

As in OmegaConf, an odd number of backslashes before ``${`` escapes it, and each pair there stands for one backslash.
"""

from __future__ import annotations

import os
import re
from typing import Any

from k3train.config.deferred import VARIABLE, default_of, map_texts
from k3train.config.private import SHELL_KEYS, is_sensitive
from k3train.config.references import SETTING, SYNTAX_HINT, VARIABLE_START, ExpansionLimit, references_in
from k3train.errors import InputError

# The brackets are code points that Unicode reserves for a program's own use.
_OPEN = "\ufdd0"
_OPEN_SENSITIVE = "\ufdd1"
_CLOSE = "\ufdd2"
_BRACKETS = _OPEN + _OPEN_SENSITIVE + _CLOSE
# Matches a bracketed variable with no other one in its default. The group is "NAME" or "NAME,default".
_INNERMOST = re.compile(f"[{_OPEN}{_OPEN_SENSITIVE}]([^{_BRACKETS}]*){_CLOSE}")


def interpolate(tree: dict[str, Any]) -> None:
    """Expands the references in `tree` in place. Shell text is left alone."""
    slurm = tree.get("slurm", {})
    shell_names = [key.removeprefix("slurm.") for key in SHELL_KEYS]
    shell = {name: slurm.pop(name) for name in shell_names if name in slurm}
    if "${" in repr(tree):
        ExpansionLimit(tree).check()
        expanded = _follow_references(map_texts("", tree, _bracket_variables))
        tree.update(map_texts("", expanded, _finish_variables))
    if shell:
        tree["slurm"].update(shell)


def _bracket_variables(key: str, text: str) -> str:
    """Rewrites each ``${oc.env:…}`` with the special brackets, so that OmegaConf passes it through."""

    def bracket(token: re.Match[str]) -> str:
        if token[0] == "}":
            return _CLOSE
        return token["setting"] or (_OPEN_SENSITIVE if is_sensitive(key) else _OPEN)

    parts = []
    position = 0
    for reference in references_in(key, text):
        before = text[position : reference.start()]
        if re.match(VARIABLE_START, reference[0]):
            # OmegaConf will not see this reference, so the backslashes before it are halved here.
            before = before[: len(before) - _final_backslashes(before) // 2]
        # A ${section.key} is matched whole and kept, so any other } closes a variable.
        parts += [before, re.sub(rf"(?P<setting>{SETTING})|{VARIABLE_START}|\}}", bracket, reference[0])]
        position = reference.end()
    return "".join(parts) + text[position:]


def _follow_references(tree: dict[str, Any]) -> Any:
    """Returns the tree with each ``${section.key}`` replaced by that setting's value."""
    if "${" not in repr(tree):
        return tree
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    except OmegaConfBaseException as error:  # Its message may quote a value.
        raise InputError(f"{error.full_key}: a ${{…}} in it cannot be filled in. {SYNTAX_HINT}") from None


def _finish_variables(key: str, text: str) -> str | None:
    return _as_written(key, text) if is_sensitive(key) else _filled_in(key, text)


def _as_written(key: str, text: str) -> str:
    """Turns the bracketed variables back into ``${oc.env:…}``, the form that `deferred.resolved` reads."""
    # The split alternates between literal text and the inside of a variable.
    *pairs, last = _INNERMOST.split(text)
    parts = []
    for literal, inside in zip(pairs[::2], pairs[1::2], strict=True):
        written = f"${{oc.env:{inside}}}"
        if not VARIABLE.fullmatch(written) or set(literal) & set(_BRACKETS):
            raise InputError(f"{key} is saved as written, so the name and default of a variable must be plain text")
        # The backslashes before the variable are doubled again, so that they do not escape it.
        parts += [_escaped(literal), "\\" * _final_backslashes(literal), written]
    return "".join(parts) + _escaped(last)


def _filled_in(key: str, text: str) -> str | None:
    """Replaces the bracketed variables by their values, from the innermost outward."""
    if _OPEN_SENSITIVE in text:
        raise InputError(
            f"{key} is saved where others can read it, so it cannot take a variable from a free-form setting or a URI. "
            "If the variable is no secret, name it here too, as ${oc.env:NAME}."
        )

    def value_of(variable: re.Match[str]) -> str | None:
        name, comma, default = variable[1].partition(",")
        name = name.strip()
        if name in os.environ:
            return os.environ[name]
        if not comma:
            raise InputError(f"{key} needs the environment variable {name}, which is not set. Export it.")
        return default_of(default)

    for _ in range(text.count(_CLOSE)):
        if whole := _INNERMOST.fullmatch(text):
            return value_of(whole)
        if not _INNERMOST.search(text):
            break
        text = _INNERMOST.sub(lambda variable: value_of(variable) or "", text)
    return text


def _escaped(literal: str) -> str:
    """Escapes whatever looks like a variable in literal text."""
    return VARIABLE.sub(lambda match: 2 * match["backslashes"] + "\\" + match["written"], literal)


def _final_backslashes(text: str) -> int:
    return len(text) - len(text.rstrip("\\"))
