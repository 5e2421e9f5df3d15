"""Checks the names in ``benchmarks.tasks`` against the harness's task files, fast enough for a login node.

The harness's own index parses all of its 14,000 files. Here only those that mention a name are parsed.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from k3train.config.benchmarks import BenchmarksConfig
from k3train.errors import InputError, did_you_mean

_MOST_INCLUDES = 16  # The depth beyond which files are taken to include each other.
Definition = dict[str, Any]  # A task file's settings, with those that it includes.


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads a task file without importing the functions that it names."""


_Loader.add_constructor("!function", lambda loader, node: loader.construct_scalar(node))


def unsafe_task_error(name: str) -> InputError:
    return InputError(
        f"the task {name} runs code that the model writes, with your rights and in no sandbox. To allow that, give "
        "k3 eval --confirm-run-unsafe-code, or a run benchmarks.confirm_run_unsafe_code=true."
    )


def check_tasks(settings: BenchmarksConfig) -> None:
    """Raises `InputError` if the harness is not installed, or a task is unknown or not allowed to run."""
    spec = find_spec("lm_eval")
    if spec is None or spec.origin is None:
        raise InputError("benchmarks need lm-evaluation-harness, which is an extra: pip install 'k3train[eval]'")
    own = _own_definitions(settings.include_path)
    built_in = list(_files(str(Path(spec.origin).with_name("tasks"))))
    for name in settings.tasks:
        definition = next((each for each in own if name in _names_in(each)), None) or _search(built_in, name)
        if definition is None:
            known = [name for each in own for name in _names_in(each)]
            known += [file.rpartition("/")[2].removesuffix(".yaml").lstrip("_") for file in built_in]
            where = f", nor in a .yaml file of {settings.include_path}" if settings.include_path else ""
            raise InputError(
                f"lm-evaluation-harness has no task {name}{where}.{did_you_mean(name, set(known) - {name})} "
                "lm-eval ls tasks lists its own."
            )
        if definition.get("unsafe_code") and not settings.confirm_run_unsafe_code:
            raise unsafe_task_error(name)


def needs_built_in_tasks(settings: BenchmarksConfig) -> bool:
    """Returns whether the harness must index its own task files, which takes many seconds."""
    own = {_names_in(each)[0]: each for each in _own_definitions(settings.include_path)}
    wanted = list(settings.tasks)
    for name in wanted:
        if not isinstance(name, str) or name not in own:
            return True
        if "group" in own[name]:
            wanted += [member for member in _as_list(own[name].get("task")) if member not in wanted]
    return False


def _own_definitions(folder: str | None) -> list[Definition]:
    """Reads the user's task files. A broken one is an error, where the harness would skip it in silence."""
    if folder is None:
        return []
    if not os.path.isdir(folder):
        raise InputError(f"benchmarks.include_path={folder} is not a folder")
    definitions = []
    for file in _files(folder):
        try:
            definitions += [_read(Path(file))] if file.endswith(".yaml") else []
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"the task file {file} cannot be read: {' '.join(str(error).split())}") from None
    return [definition for definition in definitions if _names_in(definition)]


def _search(files: list[str], name: str) -> Definition | None:
    """Returns a definition in `files` that has `name`. The files that are named like it are read first."""
    endings = f"/{name}.yaml", f"/_{name}.yaml"
    family = name.partition("_")[0]
    for file in sorted(files, key=lambda file: (not file.endswith(endings), family not in file)):
        try:
            with open(file, "rb") as stream:
                definition = _read(Path(file)) if name.encode() in stream.read() else {}
        except (OSError, yaml.YAMLError):
            continue
        if name in _names_in(definition):
            return definition
    return None


def _files(folder: str) -> Iterator[str]:
    """Yields the paths of the task files under `folder`, and of the templates that they may include."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__", ".ipynb_checkpoints"})
        yield from (f"{parent}/{name}" for name in sorted(names) if not name.endswith((".py", ".md")))


def _read(file: Path, depth: int = 0) -> Definition:
    if depth > _MOST_INCLUDES:
        raise yaml.YAMLError("its include goes in a circle")
    own = yaml.load(file.read_bytes(), _Loader)
    if not isinstance(own, dict):
        return {}
    merged: Definition = {}
    for included in _as_list(own.get("include")):
        merged |= _read(file.parent / str(included), depth + 1)
    return merged | own


def _names_in(definition: Definition) -> list[str]:
    """Returns the name of a definition's group or task, followed by its tags."""
    names = [definition.get("group") or definition.get("task"), *_as_list(definition.get("tag"))]
    return [name for name in names if isinstance(name, str)]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
