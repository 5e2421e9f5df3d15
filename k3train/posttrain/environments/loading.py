"""Finds a task's environment and makes it. This runs users' code, so only workers call it."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import sys
import traceback
import typing
from collections.abc import Callable
from typing import Any

from k3train.config.deferred import quotable_values, resolved
from k3train.config.secrets import without_values
from k3train.errors import InputError, did_you_mean
from k3train.posttrain.environments.interface import Environment

_HERE = __name__.rpartition(".")[0]
_SHIPPED = {"answers": f"{_HERE}.answers:Answers", "mailbox": f"{_HERE}.mailbox:Mailbox"}
_BUILTIN = "builtin:"
_options_in_use: dict[str, str] = {}  # Of all the environments that this process has made.


def described(error: BaseException) -> str:
    """With the innermost line that is neither Python's own nor this package's, if there is one."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    frames = [frame for frame in frames if not frame.filename.startswith(os.path.dirname(__file__))] or frames
    library = (os.path.dirname(os.__file__), os.path.dirname(__file__))
    own = [frame for frame in frames if "-packages" in frame.filename or not frame.filename.startswith(library)]
    # The first is the user's own method, and the last may lie deep in a library.
    places = dict.fromkeys(f"{frame.filename}:{frame.lineno}" for frame in own[-1:] + own[:1] or frames[-1:])
    message = without_values(str(error), _options_in_use)
    return f"{type(error).__name__}: {message[:500]} ({', from '.join(places)})"


def annotations_of(function: Callable[..., Any]) -> list[tuple[inspect.Parameter, Any]]:
    """Each parameter with its type. Where none is written, or it names what is not imported, its default's."""
    body = inspect.unwrap(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    names = getattr(body, "__globals__", {})
    found = []
    for parameter in inspect.signature(function).parameters.values():
        kind = type(parameter.default) if isinstance(parameter.default, bool | int | float | str) else Any
        if parameter.annotation is not parameter.empty:
            holder = type("Holder", (), {"__annotations__": {"it": parameter.annotation}})
            try:  # noqa: SIM105
                kind = typing.get_type_hints(holder, names, names, include_extras=True)["it"]
            except NameError:
                pass
        found.append((parameter, kind))
    return found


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
        maker = _class_of(key, name)
    _options_in_use.update(quotable_values(f"{key}.options", options))
    keywords = _keywords(key, name, maker, path, resolved(f"{key}.options", options))
    try:
        return maker(**keywords, **({"_store": store} if name == "answers" else {}))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {name} cannot be made: {described(error)}") from None


def _class_of(key: str, name: str) -> type[Environment]:
    setting = f"{key}.environment={name}"
    if not (match := re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", _SHIPPED.get(name, name))) or ".py:" in name:
        raise InputError(f"{setting} must be answers, mailbox or package.module:Class.{did_you_mean(name, _SHIPPED)}")
    if name not in _SHIPPED and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that a stray file there replaces no library.
    try:
        module = importlib.import_module(match[1])
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{match[1]}.".startswith(f"{error.name}."):
            raise InputError(
                f"{setting}: there is no module {error.name} on {os.uname().nodename}, neither installed nor in "
                f"{os.getcwd()}. Install its package, add its folder to PYTHONPATH, or start from that folder."
            ) from None
        raise InputError(f"{setting}: importing {match[1]} failed: {described(error)}") from None
    if (found := getattr(module, match[2], None)) is None:
        classes = [known for known, value in vars(module).items() if isinstance(value, type)]
        where = getattr(module, "__file__", None) or match[1]
        raise InputError(f"{setting}: {where} has no {match[2]}.{did_you_mean(match[2], classes)}")
    if not (isinstance(found, type) and issubclass(found, Environment)):
        raise InputError(f"{setting} is not a subclass of k3train.Environment")
    if inspect.isabstract(found):
        raise InputError(f"{setting} must also define {', '.join(sorted(found.__abstractmethods__))}")
    return found


def _keywords(key: str, name: str, maker: Any, path: str | None, options: dict[str, Any]) -> dict[str, Any]:
    def setting(option: str) -> str:
        return f"{key}.path" if option == "path" else f"{key}.options.{option}"

    if "path" in options:
        raise InputError(f"{key}.options.path must be written {key}.path")
    given = options | ({"path": path} if path else {})
    parameters = annotations_of(maker)
    named = {
        parameter.name: (parameter, kind)
        for parameter, kind in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name[0] != "_"
    }
    rest = [kind for parameter, kind in parameters if parameter.kind is parameter.VAR_KEYWORD]
    if not rest and (unknown := [option for option in given if option not in named]):
        takes = f"It takes {', '.join(named)}." if named else "It takes nothing."
        raise InputError(f"{setting(unknown[0])} is unknown to {name}.{did_you_mean(unknown[0], named)} {takes}")
    if missing := [setting(one) for one, (it, _) in named.items() if it.default is it.empty and one not in given]:
        raise InputError(f"{name} needs {' and '.join(missing)}")
    return {
        option: _converted(setting(option), value, named[option][1] if option in named else rest[0])
        for option, value in given.items()
    }


def _converted(setting: str, value: Any, kind: Any) -> Any:
    if kind is Any or kind is type(value):
        return value
    from pydantic import PydanticUserError, TypeAdapter, ValidationError

    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] in ("list_type", "tuple_type", "set_type") and isinstance(value, str):
            return _converted(setting, [value], kind)  # As elsewhere in a config, one item needs no brackets.
        inner = "".join(f".{part}" for part in fault["loc"] if isinstance(value, list | dict))
        raise InputError(f"{setting}{inner}: {fault['msg']}") from None
    except PydanticUserError:
        raise InputError(f"{setting}: a config cannot give a {kind}. Take text, and make it from that.") from None
