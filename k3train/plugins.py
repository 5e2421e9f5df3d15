"""Loads the classes that a config names as ``package.module:Class``: callbacks, losses, sinks and environments.

Loading runs the user's code. Options arrive as text, and are converted by the annotations of the class's constructor.
"""

from __future__ import annotations

import importlib
import inspect
import os
import re
import sys
import traceback
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from k3train.config.deferred import quotable_values, resolved
from k3train.config.plugins import PluginConfig
from k3train.config.secrets import without_values
from k3train.errors import InputError, did_you_mean

T = TypeVar("T")
_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
# The options of all plugins that this process has built. They may be secrets, so no message quotes them.
_options_in_use: dict[str, str] = {}


def build_plugin(key: str, plugin: PluginConfig, base: type[T], builtin: Mapping[str, str] | None = None) -> T:
    """Builds the plugin that the config has at `key`. It must be a subclass of `base`.

    `builtin` maps short names to the ``module:Class`` that they stand for.
    """
    plugin_class = load_class(f"{key}.class", plugin.class_name, base, builtin)
    return instantiate(key, plugin.class_name, plugin_class, plugin.options)


def check_plugin(key: str, plugin: PluginConfig, base: type[T], builtin: Mapping[str, str] | None = None) -> None:
    """Refuses a plugin whose class cannot be loaded, or does not take its options. It does not call the constructor."""
    plugin_class = load_class(f"{key}.class", plugin.class_name, base, builtin)
    _arguments(key, plugin.class_name, plugin_class, resolved(f"{key}.options", plugin.options), {})


def loaded_source_files(class_names: Iterable[str]) -> list[Path]:
    """Returns the source files of the user's code behind these classes, as far as this process has imported it.

    That is each class's package and, unless that is an installed one, the modules that lie beside it.
    """
    folders = set()
    for class_name in class_names:
        package = class_name.partition(":")[0].partition(".")[0]
        module = sys.modules.get(package) if ":" in class_name and package != __package__ else None
        if module is None:
            continue
        # A module has its file, and a package its folders. "-packages" matches site-packages and dist-packages.
        for place in map(Path, getattr(module, "__path__", None) or [module.__file__ or ""]):
            folders.add(place if "-packages" in str(place) else place.parent)
    files = set()
    for name, module in list(sys.modules.items()) if folders else ():
        file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if not (isinstance(file, str) and file.endswith(".py")) or file.startswith(_PACKAGE_FOLDER):
            continue
        package = name.partition(".")[0]
        homes = {Path(file), *Path(file).parents}
        # The module counts if its top-level package lies directly in one of the folders, or is one of them.
        if any(homes & {folder / package, folder / f"{package}.py"} or folder.stem == package for folder in folders):
            files.add(Path(file))
    return sorted(file for file in files if file.is_file())


def load_class(setting: str, name: str, base: type[T], builtin: Mapping[str, str] | None = None) -> type[T]:
    """Imports the class `name`, which is the value of `setting`, and checks that it implements `base`."""
    builtin = builtin or {}
    setting = f"{setting}={name}"
    # A dotted module name, a colon and a class name. "file.py:Class" would match too, so it is refused separately.
    match = re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", builtin.get(name, name))
    if not match or ".py:" in name:
        choices = f"{', '.join(builtin)} or " if builtin else ""
        raise InputError(f"{setting} must be {choices}package.module:Class.{did_you_mean(name, builtin)}")
    module_name, class_name = match.groups()
    if name not in builtin and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that a stray file there replaces no library.
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(
                f"{setting}: there is no module {error.name} on {os.uname().nodename}, neither installed nor in "
                f"{os.getcwd()}. Install its package, add its folder to PYTHONPATH, or start from that folder."
            ) from None
        raise InputError(f"{setting}: importing {module_name} failed: {describe_error(error)}") from None
    found = getattr(module, class_name, None)
    if found is None:
        classes = [known for known, value in vars(module).items() if isinstance(value, type)]
        where = getattr(module, "__file__", None) or module_name
        raise InputError(f"{setting}: {where} has no {class_name}.{did_you_mean(class_name, classes)}")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{setting} is not a subclass of k3train.{base.__name__}")
    if inspect.isabstract(found):
        missing = getattr(found, "__abstractmethods__", ())
        raise InputError(f"{setting} must also define {', '.join(sorted(missing))}")
    return found


def instantiate(
    key: str,
    name: str,
    factory: Callable[..., T],
    options: dict[str, Any],
    *,
    fields: Mapping[str, Any] | None = None,
    extra: Mapping[str, Any] | None = None,
) -> T:
    """Calls `factory` with the options at ``key.options``, each converted to the type of its parameter.

    `fields` are arguments that the config has directly under `key`. Those that are None count as not given.
    `extra` are arguments that do not come from the config, and are passed as they are.
    """
    _options_in_use.update(quotable_values(f"{key}.options", options))
    arguments = _arguments(key, name, factory, resolved(f"{key}.options", options), fields or {})
    try:
        return factory(**arguments, **(extra or {}))
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {name} cannot be made: {describe_error(error)}") from None


def describe_error(error: BaseException) -> str:
    """Describes an exception from a plugin in one line, with its place in the user's code if there is one."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    frames = [frame for frame in frames if not frame.filename.startswith(_PACKAGE_FOLDER)] or frames
    library = (os.path.dirname(os.__file__), _PACKAGE_FOLDER)
    # These frames are in neither the standard library nor k3train: the user's code, and installed packages.
    own = [frame for frame in frames if "-packages" in frame.filename or not frame.filename.startswith(library)]
    # The outermost is the user's own method, and the innermost, shown first, may lie deep in a library.
    shown = [own[-1], own[0]] if own else frames[-1:]
    places = dict.fromkeys(f"{frame.filename}:{frame.lineno}" for frame in shown)
    message = without_values(str(error), _options_in_use)
    return f"{type(error).__name__}: {message[:500]} ({', from '.join(places)})"


def annotations_of(function: Callable[..., Any]) -> list[tuple[inspect.Parameter, Any]]:
    """Returns each parameter with its type. Without a usable annotation, that is the type of its default."""
    body = inspect.unwrap(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    names = getattr(body, "__globals__", {})
    found = []
    for parameter in inspect.signature(function).parameters.values():
        kind = type(parameter.default) if isinstance(parameter.default, bool | int | float | str) else Any
        if parameter.annotation is not parameter.empty:
            # Each annotation is resolved alone, on a throwaway class. One that cannot be, such as a name that is
            # imported only under TYPE_CHECKING, then does not spoil the others.
            holder = type("Holder", (), {"__annotations__": {"it": parameter.annotation}})
            try:  # noqa: SIM105
                kind = typing.get_type_hints(holder, names, names, include_extras=True)["it"]
            except NameError:
                pass
        found.append((parameter, kind))
    return found


def _arguments(
    key: str, name: str, factory: Callable[..., Any], options: dict[str, Any], fields: Mapping[str, Any]
) -> dict[str, Any]:
    """Checks the options against the parameters of `factory`, and returns them as its keyword arguments."""

    def setting(option: str) -> str:
        return f"{key}.{option}" if option in fields else f"{key}.options.{option}"

    for field in fields:
        if field in options:
            raise InputError(f"{key}.options.{field} must be written {key}.{field}")
    given = options | {field: value for field, value in fields.items() if value is not None}
    parameters = annotations_of(factory)
    named = {
        parameter.name: (parameter, kind)
        for parameter, kind in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name[0] != "_"
    }
    # The type of ``**kwargs``, if the factory has that, and so takes options of any name.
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
    """Converts the value of an option to the type `kind`."""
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
