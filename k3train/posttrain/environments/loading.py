"""Builds a task's environment. This runs users' code, so only workers call it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from k3train.errors import InputError
from k3train.plugins import instantiate, load_class
from k3train.posttrain.environments.interface import Environment

_HERE = __name__.rpartition(".")[0]
_SHIPPED = {"answers": f"{_HERE}.answers:Answers", "mailbox": f"{_HERE}.mailbox:Mailbox"}
_BUILTIN = "builtin:"


def make(key: str, name: str, path: str | None, options: dict[str, Any], store: int | None) -> Environment:
    """`key` is the task's place in the config. `store` is a file that the workers of one pool share."""
    maker: Callable[..., Environment]
    if name == "answers" and path and path.startswith(_BUILTIN):
        from k3train.posttrain.environments.builtin import SETS

        if (chosen := path.removeprefix(_BUILTIN)) not in SETS:
            raise InputError(f"{key}.path={path} is unknown. Built in: {', '.join(_BUILTIN + one for one in SETS)}.")
        maker = SETS[chosen]
        name = path
        path = None
    else:
        maker = load_class(f"{key}.environment", name, Environment, _SHIPPED)  # type: ignore[type-abstract]
    extra = {"_store": store} if name == "answers" else {}
    return instantiate(key, name, maker, options, fields={"path": path}, extra=extra)
