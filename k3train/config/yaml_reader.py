"""Reads YAML and ``key=value`` text into settings, leaving every scalar as the text that was typed.

YAML's own typing turns ``12:00:00`` into 43200, ``off`` into false and ``1e-4`` into a string, so it is not used.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import yaml

from k3train.config.plugins import PLUGIN_KEYS
from k3train.config.private import is_sensitive, without_indices
from k3train.config.secrets import redact
from k3train.errors import InputError
from k3train.storage import StoragePath

_NULLS = ("", "~", "null", "Null", "NULL")
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
# These limits are needed because YAML's aliases let a few lines stand for billions of values.
_MAX_VALUES = 200_000
_MAX_BYTES = 16 << 20
_MAX_DEPTH = 16
_TOO_LARGE = "too large or too deep for a config"
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(frozen=True)
class Setting:
    """One dotted key with its value, and where it was written: ``file:line`` or "the command line"."""

    key: str
    value: Any
    origin: str


def read_file(file: StoragePath, name: str) -> list[Setting]:
    """Returns the settings of a YAML file, which errors call `name`."""
    if file.size() > _MAX_BYTES:
        raise InputError(f"{name} is larger than the limit of {_MAX_BYTES >> 20} MiB for a config. Is it a dataset?")
    return parse_file(file.read_bytes(), name)


def parse_file(data: bytes, name: str) -> list[Setting]:
    """Returns the settings of YAML text, by dotted key, in the file's order."""
    try:
        root = _compose(data, name)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        hint = " Indent with spaces, not tabs." if re.search(rb"^ *\t", data, re.MULTILINE) else ""
        raise InputError(f"{name}:{mark.line + 1 if mark else 1}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{name} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{name} should hold sections such as 'train:', one key a line")
    return _Reader(name).settings(root, "")


def parse_override(text: str) -> list[Setting]:
    """Returns the settings of one ``key=value``. A mapping as the value gives one for each of its keys."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise InputError(f"{redact(text)!r} is not of the form key=value, as in train.steps=100")
    if not value.startswith(("[", "{", '"', "'")):
        return [Setting(key, None if value in _NULLS else value, "the command line")]
    try:
        node = _compose(value, key)
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", "unreadable text")
        raise InputError(f"{key}: cannot read the value as YAML: {problem}. Write a list as {key}=[a,b].") from None
    assert node is not None
    return _Reader(None).entry(key, node, node)


def _compose(text: str | bytes, name: str) -> yaml.Node | None:
    """Parses YAML into nodes.

    The limits are checked first on the parser's stream of events, because composing is recursive and can overflow C's
    stack.
    """
    depth = 0
    for count, event in enumerate(yaml.parse(text, _Loader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > 2 * _MAX_DEPTH or count > 3 * _MAX_VALUES:
            raise InputError(f"{name}: {_TOO_LARGE}")
    return yaml.compose(text, _Loader)


def _is_whole_plugin(key: str, node: yaml.MappingNode) -> bool:
    """Whether a mapping gives a plugin with its class. It is then one value, so no earlier class's options survive."""
    return without_indices(key) in PLUGIN_KEYS and any(name.value == "class" for name, _ in node.value)


class _Reader:
    """Turns YAML nodes into settings. It counts what it reads, since aliases can multiply a small file."""

    def __init__(self, file: str | None) -> None:
        self._file = file
        self._values = 0
        self._characters = 0

    def _origin(self, node: yaml.Node) -> str:
        return f"{self._file}:{node.start_mark.line + 1}" if self._file else "the command line"

    def settings(self, node: yaml.MappingNode, prefix: str) -> list[Setting]:
        """Returns the settings in a mapping, with `prefix` before each key."""
        found: dict[str, Setting] = {}
        for key, (key_node, value_node) in self._pairs(node, prefix).items():
            for setting in self.entry(prefix + key, key_node, value_node):
                if first := found.get(setting.key):
                    raise InputError(f"{setting.origin}: {setting.key} is repeated; it is also at {first.origin}")
                found[setting.key] = setting
        return list(found.values())

    def entry(self, key: str, key_node: yaml.Node, node: yaml.Node) -> list[Setting]:
        """Returns the settings of one key: those inside it if it is a section, and else its own."""
        self._visit(node, key)
        if isinstance(node, yaml.MappingNode) and node.value and not _is_whole_plugin(key, node):
            return self.settings(node, f"{key}.")
        return [Setting(key, self._value(node, key), self._origin(key_node))]

    def _visit(self, node: yaml.Node, key: str) -> None:
        """Counts a node against the limits, and refuses a tag that would construct an object."""
        self._values += 1
        self._characters += len(key.rpartition(".")[2]) + len(node.value)
        if self._values > _MAX_VALUES or self._characters > 2 * _MAX_BYTES or key.count(".") > _MAX_DEPTH:
            raise InputError(f"{self._origin(node)}: {_TOO_LARGE}; does an alias repeat itself?")
        if node.tag not in _PLAIN_TAGS:
            found = "begins with !, so put it in quotes" if is_sensitive(key) else f"has the tag {node.tag}"
            raise InputError(f"{self._origin(node)}: {key} {found}; a config holds plain values only")

    def _pairs(self, node: yaml.MappingNode, prefix: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Returns a mapping's key and value nodes by key, with YAML's ``<<`` merges applied."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key_node, value in node.value:
            key = key_node.value
            if not isinstance(key, str):
                raise InputError(f"{self._origin(key_node)}: a key must be a word")
            if key in own:
                first = self._origin(own[key][0])
                raise InputError(f"{self._origin(key_node)}: {prefix}{key} is repeated; it is also at {first}")
            if key == "<<" and isinstance(value, yaml.MappingNode):
                self._visit(value, prefix)
                merged |= self._pairs(value, prefix + "<<.")
            else:
                own[key] = (key_node, value)
        return merged | own

    def _value(self, node: yaml.Node, key: str) -> Any:
        """Returns a node as nested lists, dicts, strings and None."""
        self._visit(node, key)
        if isinstance(node, yaml.MappingNode):
            return {name: self._value(pair[1], f"{key}.{name}") for name, pair in self._pairs(node, f"{key}.").items()}
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, f"{key}.{index}") for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return None if not node.style and node.value in _NULLS else node.value
