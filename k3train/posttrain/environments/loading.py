"""Builds a task's environment. This runs users' code, so only workers call it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from k3train.errors import InputError
from k3train.plugins import instantiate, load_class
from k3train.posttrain.environments.interface import Environment

_PACKAGE = __name__.rpartition(".")[0]
_SHIPPED = {"answers": f"{_PACKAGE}.answers:Answers", "mailbox": f"{_PACKAGE}.mailbox:Mailbox"}
_BUILTIN = "builtin:"


def make_environment(
    key: str, name: str, path: str | None, options: dict[str, Any], cache_descriptor: int | None
) -> Environment:
    """Builds the environment `name` with a task's path and options. The arguments are the fields of a `TaskSpec`."""
    factory: Callable[..., Environment]
    if name == "answers" and path and path.startswith(_BUILTIN):
        from k3train.posttrain.environments.builtin import SETS

        chosen = path.removeprefix(_BUILTIN)
        if chosen not in SETS:
            raise InputError(f"{key}.path={path} is unknown. Built in: {', '.join(_BUILTIN + one for one in SETS)}.")
        factory = SETS[chosen]
        name = path
        path = None
    else:
        factory = load_class(f"{key}.environment", name, Environment, _SHIPPED)  # type: ignore[type-abstract]
    extra = {"_store": cache_descriptor} if name == "answers" else {}
    return instantiate(key, name, factory, options, fields={"path": path}, extra=extra)
