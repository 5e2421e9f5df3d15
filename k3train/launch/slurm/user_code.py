"""Finds the user's own source files that a job's plugins need, for the job's snapshot of the code.

Nothing is imported: modules are located with Python's finders, and their imports are read from their syntax trees. So
no user code runs, and torch is not loaded. A module is the user's own if it is neither part of Python nor in a
``site-packages`` folder: it is in the working directory, on ``PYTHONPATH``, or an editable install.
"""

from __future__ import annotations

import ast
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from k3train.errors import InputError, some
from k3train.rundir import identity

_MIB = 1 << 20
_LARGEST_DATA_BYTES = 8 * _MIB  # A larger data file is linked to, and not copied.
# The limits for one module or package.
_MOST_BYTES = 64 * _MIB
_MOST_FILES = 5000
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_NEVER_COPIED = {"k3train", "__main__", *sys.stdlib_module_names}


@dataclass(frozen=True)
class SourceFile:
    """A file for the snapshot. It is read once, so the snapshot's digest is of exactly what is written."""

    content: bytes = b""
    mode: int = 0o644
    link: Path | None = None  # If set, the snapshot gets only a symbolic link to this file.


@dataclass
class UserCode:
    """The result of `collect`."""

    files: dict[Path, SourceFile] = field(default_factory=dict)  # By their paths below an entry of ``sys.path``.
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Unit:
    """What is copied as a whole: a regular package with all that is in it, or a module that is in no such package."""

    name: str  # It has dots if it lies in a namespace package, which is a folder without ``__init__.py``.
    source: Path  # The package's folder, or the module's file.

    @property
    def target(self) -> Path:
        """Its path in the snapshot. An editable install may map a package to a folder of another name."""
        *parents, last = self.name.split(".")
        return Path(*parents, last if self.source.is_dir() else last + "".join(self.source.suffixes))


class _TooLarge(Exception):
    """A unit is over the limits."""


def collect(classes: Mapping[str, str], kept_folder: Path | None = None) -> UserCode:
    """Returns the user's files that define these classes, and the user's files that those import.

    `classes` maps settings to ``module:Class``, as `Config.plugin_classes` does. `kept_folder` is the user code of the
    run's last snapshot. All of that is kept as it is, and only modules that it lacks are looked up.
    """
    importlib.invalidate_caches()
    code = UserCode()
    if kept_folder and kept_folder.is_dir():
        code.files = _read_kept_files(kept_folder)
        if edited := _edited_since(code.files, classes):
            code.warnings.append(
                f"the job runs the run's own copy of {some(edited)}, not your edited one. --new-code changes that"
            )
    _add_modules(code, classes)
    return code


def write_files(files: Mapping[Path, SourceFile], folder: Path) -> None:
    """Writes the files below `folder`. A file that only its owner may read stays so."""
    for path, file in files.items():
        target = folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.link:
            target.symlink_to(file.link)
        else:
            target.touch(file.mode | 0o600)
            target.write_bytes(file.content)


@contextmanager
def importing_from(folder: Path | None) -> Iterator[None]:
    """Has imports look in `folder` first, in this process and in those that it starts, such as environment workers.

    Modules that `folder` also has are unloaded for the ``with`` block, and put back afterwards.
    """
    if folder is None or not folder.is_dir():
        yield
        return
    top_level = {entry.name.partition(".")[0] for entry in folder.iterdir()} - {"__pycache__"}

    def unload() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in top_level}

    earlier = unload()
    earlier_path = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), earlier_path]))
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if earlier_path is None:
            del os.environ["PYTHONPATH"]
        else:
            os.environ["PYTHONPATH"] = earlier_path
        unload()
        sys.modules.update(earlier)


def _add_modules(code: UserCode, classes: Mapping[str, str]) -> None:
    """Adds the modules of `classes` that `code` lacks, and in turn the modules that those import."""
    settings = {name.partition(":")[0]: f"{key}={name}" for key, name in classes.items() if ":" in name}
    pending = list(settings)  # The named modules come first, so none of them is taken for a mere import.
    seen_modules = set(pending)
    seen_units = set()
    for module in pending:
        unit = None if _has_module(code.files, module) else _find_unit(module)
        if unit is None or unit in seen_units:
            continue
        seen_units.add(unit)
        try:
            files = _read_unit(unit)
        except (_TooLarge, OSError) as error:
            if module in settings:
                raise InputError(
                    f"{settings[module]}: {unit.source} cannot be copied for the job: {error}. Move what the job does "
                    "not need out of it, or install it with pip, without -e, so that it is not copied."
                ) from None
            code.warnings.append(f"the job imports {unit.name} from {unit.source}, which is not copied: {error}")
            continue
        if module not in settings and any(path.name.endswith(tuple(EXTENSION_SUFFIXES)) for path in files):
            # A library built from source, which may find its shared libraries by their paths.
            code.warnings.append(f"the job imports {unit.name} from {unit.source}, which is not copied: it is compiled")
            continue
        code.files = files | code.files
        if large := [str(file.link) for path, file in files.items() if file.link and not _is_hidden(path.name)]:
            code.warnings.append(f"the job reads {some(large)} in place, since that is too large to copy")
        imported = {name for path, file in files.items() for name in _imports(path, file)}
        pending += sorted(imported - seen_modules)
        seen_modules |= imported


def _has_module(files: Mapping[Path, SourceFile], module: str) -> bool:
    """Whether `files` have the module, or a regular package that it would be in."""
    path = Path()
    for part in module.split("."):
        if path / f"{part}.py" in files or path / part / "__init__.py" in files:
            return True
        path /= part
    return False


def _find_unit(module: str) -> _Unit | None:
    """Returns the unit that holds `module`, or None if that is missing or not the user's own source."""
    top, *rest = module.split(".")
    if top in _NEVER_COPIED or not all(part.isidentifier() for part in (top, *rest)):
        return None
    name = top
    spec = _find_top_level(top)
    while spec and spec.origin is None and spec.submodule_search_locations and rest:  # A namespace package.
        part = rest.pop(0)
        name += f".{part}"
        # With its dotted name, the finder would need the parent to be imported.
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    file = Path(spec.origin).absolute()
    is_installed = not _INSTALL_FOLDERS.isdisjoint(file.parts) or file.is_relative_to(Path(os.__file__).parent)
    if is_installed or not file.is_file():  # A module in a zip archive has no file.
        return None
    return _Unit(name, file if spec.submodule_search_locations is None else file.parent)


def _find_top_level(name: str) -> ModuleSpec | None:
    """Finds a module as `plugins.load_class` would import it, whether or not this process has imported it already."""
    for finder in sys.meta_path:
        # Other finders are those of editable installs.
        spec = (
            PathFinder.find_spec(name, [*sys.path, os.getcwd()])
            if finder is PathFinder
            else finder.find_spec(name, None)
        )
        if spec:
            return spec
    return None


def _read_unit(unit: _Unit) -> dict[Path, SourceFile]:
    """Reads a unit's files. For a lone module, those are itself and the data that it names beside itself."""
    files = _read_tree(unit.source, unit.target)
    if unit.source.is_file():
        for name in _data_beside(unit.source):
            source = unit.source.parent / name
            target = unit.target.parent / name
            try:
                files |= _read_tree(source, target)
            except _TooLarge:
                files[target] = SourceFile(link=source.resolve())
    return files


def _read_tree(source: Path, target: Path) -> dict[Path, SourceFile]:
    """Reads a file or a folder that is to be at `target` in the snapshot. Stops as soon as it is over the limits."""
    files = {}
    size = 0
    for path in _files_in(source):
        file = _read_file(path)
        files[target / path.relative_to(source)] = file
        size += len(file.content)
        if size > _MOST_BYTES or len(files) > _MOST_FILES:
            raise _TooLarge(f"it has over {_MOST_BYTES // _MIB} MiB or {_MOST_FILES:,} files")
    return files


def _files_in(source: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields `source` if it is a file, or else all files below it, following links except to the folders `above`."""
    if source.is_file():
        yield source
    elif source.is_dir() and source.resolve() not in above:
        for entry in sorted(source.iterdir()):
            if not (entry.is_dir() and _is_left_out(entry)):
                yield from _files_in(entry, above | {source.resolve()})


def _is_left_out(folder: Path) -> bool:
    """Whether a folder is hidden, a cache, a virtual environment or a run directory."""
    is_environment_or_run = (folder / "pyvenv.cfg").exists() or (folder / identity.FILE).exists()
    return _is_hidden(folder.name) or folder.name == "__pycache__" or is_environment_or_run


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _read_file(path: Path) -> SourceFile:
    """Reads a file. Large data is only linked to, and so is a hidden file such as ``.env``, which may hold secrets."""
    status = path.stat()
    is_code = path.name.endswith((".py", *EXTENSION_SUFFIXES))
    if _is_hidden(path.name) or (status.st_size > _LARGEST_DATA_BYTES and not is_code):
        return SourceFile(link=path.resolve())
    if status.st_size > _MOST_BYTES:
        raise _TooLarge(f"{path.name} has over {_MOST_BYTES // _MIB} MiB")
    return SourceFile(path.read_bytes(), status.st_mode & 0o777)


def _read_kept_files(folder: Path) -> dict[Path, SourceFile]:
    """Reads back what `write_files` wrote."""
    files = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.is_symlink():
            files[name] = SourceFile(link=path.readlink())
        elif path.is_file() and "__pycache__" not in name.parts:
            try:
                files[name] = SourceFile(path.read_bytes(), path.stat().st_mode & 0o777)
            except OSError as error:
                raise InputError(
                    f"{path} cannot be read: {error.strerror}. To use your own copy, add --new-code."
                ) from None
    return files


def _edited_since(kept: Mapping[Path, SourceFile], classes: Mapping[str, str]) -> list[str]:
    """Returns the kept files whose originals can still be found, and now differ."""
    current = UserCode()
    with suppress(InputError):
        _add_modules(current, classes)
    return sorted(
        str(path) for path, file in current.files.items() if path in kept and file.content != kept[path].content
    )


def _syntax_nodes(source: bytes) -> list[ast.AST]:
    """Returns all nodes of a module's syntax tree. One that does not parse has none: importing it reports the error."""
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return list(ast.walk(ast.parse(source)))
    return []


def _imports(path: Path, file: SourceFile) -> Iterator[str]:
    """Yields the absolute name of each module that the file at `path` in the snapshot may import, in functions too."""
    if path.suffix != ".py":
        return
    package = path.parent.parts
    for node in _syntax_nodes(file.content):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                base = list(package[: len(package) - level + 1]) if level else []
                if module:
                    base.append(module)
                # Each imported name may be a submodule. If it is not, it leads to the unit of its module.
                yield from (".".join([*base, alias.name]).removesuffix(".*") for alias in aliases)
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield name


def _data_beside(module: Path) -> list[str]:
    """Returns the files and folders beside a lone module that its strings name, if it uses ``__file__``.

    So ``Path(__file__).parent / "prompts.txt"`` still works in the copy.
    """
    nodes = _syntax_nodes(module.read_bytes())
    if not any(isinstance(node, ast.Name) and node.id == "__file__" for node in nodes):
        return []
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    # In an f-string or a sum, the name follows a slash.
    first_parts = {text.lstrip("/").partition("/")[0] for text in strings}
    named = [module.parent / name for name in sorted(first_parts & set(os.listdir(module.parent)))]
    # A package is copied only if it is imported. In the snapshot, it would hide an installed one of its name.
    return [
        path.name for path in named if path.is_file() or not (_is_left_out(path) or (path / "__init__.py").exists())
    ]
