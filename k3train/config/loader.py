"""Builds a `Config` from a recipe or file, what it extends, and overrides."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from k3train.config import hf_config
from k3train.config.architecture import ModelConfig
from k3train.config.deferred import MARKER
from k3train.config.errors import check_known, explain
from k3train.config.interpolation import interpolate
from k3train.config.plugins import PLUGIN_KEYS
from k3train.config.private import revealed, without_indices
from k3train.config.private_file import read_private
from k3train.config.schema import Config
from k3train.config.secrets import TRACKING_VARIABLE
from k3train.config.serialize import as_yaml, escape
from k3train.config.yaml_reader import Setting, parse_file, parse_override, read_file
from k3train.errors import InputError, did_you_mean
from k3train.storage import StoragePath, locate

_HERE = Path(__file__).parent
_MODEL_ORIGINS = ("model.preset", "model.pretrained")
# Gives the model of ``model.pretrained``, from that path and ``run.dir``.
Sizes = Callable[[str, str], ModelConfig]


def _released(path: str, run_dir: str) -> ModelConfig:
    return hf_config.read_config(locate(path))


def recipes() -> dict[str, str]:
    """The built-in recipes, each with the comment on its first line."""
    paths = sorted((_HERE / "recipes").glob("*.yaml"), key=lambda path: path.stem)
    return {path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for path in paths}


def load_config(
    source: str | os.PathLike[str], overrides: Iterable[str | Setting] = (), sizes: Sizes = _released
) -> Config:
    """`k3train.load_config` is this with `sizes` that also know runs."""
    name = os.fspath(source)
    layers = _layers(name, None, ())
    return _resolve(layers, overrides, name if name in recipes() else Path(name).stem, sizes, [os.path.dirname(name)])


def load_saved(path: Path, overrides: Iterable[str] = (), sizes: Sizes = _released) -> Config:
    """The config that a run directory holds. The directory may have moved since."""
    saved = [s for s in parse_file(path.read_bytes(), str(path)) if s.key != "run.dir"]
    saved.append(Setting("run.dir", escape(str(path.parent)), str(path)))
    return _resolve([(saved, False)], overrides, path.parent.name, sizes)


def with_overrides(config: Config, overrides: Iterable[str], folders: Sequence[str] = ()) -> Config:
    """Private values come from the config's run directory, or from `folders` if the run has moved there."""
    settings = parse_file(as_yaml(config).encode(), "the saved config")
    return _resolve([(settings, False)], overrides, config.run.name, _released, folders)


def from_dict(values: dict[str, Any]) -> Config:
    """The config whose `saving.as_dict` or `saving.as_message` gave `values`. Only the second has private values."""
    private = values.get("private", {})
    config = Config.model_validate(revealed({key: values[key] for key in values if key != "private"}, private))
    config._markers = {value: marker for marker, value in private.items()}
    return config


def _layers(name: str, parent: StoragePath | None, seen: tuple[str, ...]) -> list[tuple[list[Setting], bool]]:
    """The settings of `name` after those of what it extends, each with whether the user wrote them."""
    builtin = name in recipes()
    if builtin:
        file = locate(_HERE / "recipes" / f"{name}.yaml")
    elif parent and not name.startswith(("/", "~", "s3://")):
        file = locate(str(parent / name))
    else:
        file = locate(name)
    if str(file) in seen:
        raise InputError(f"extends: goes in a circle: {' -> '.join((*seen, str(file)))}")
    if not file.is_file():
        place = f"{seen[-1]}: extends: " if seen else ""
        raise InputError(
            f"{place}{name} is neither a file nor a recipe ({', '.join(recipes())}).{did_you_mean(name, recipes())}"
        )
    settings = read_file(file, f"recipe {name}" if builtin else str(file) if parent else name)
    below = []
    for setting in settings:
        if setting.key == "extends" and setting.value is not None:
            if not isinstance(setting.value, str):
                raise InputError(f"{setting.origin}: extends takes the name of one recipe or file")
            below = _layers(setting.value, file.parent, (*seen, str(file)))
    return [*below, ([setting for setting in settings if setting.key != "extends"], not builtin)]


def _resolve(
    layers: list[tuple[list[Setting], bool]],
    overrides: Iterable[str | Setting],
    default_name: str,
    sizes: Sizes,
    folders: Sequence[str] = (),
) -> Config:
    if isinstance(overrides, str):
        overrides = [overrides]
    parsed = (parse_override(each) if isinstance(each, str) else [each] for each in overrides)
    layers = [*layers, ([setting for some in parsed for setting in some], True)]
    settings: list[Setting] = []
    for layer, _ in layers:
        for setting in layer:
            check_known(setting)
        # A layer that names another model starts the architecture afresh.
        current = {s.key: s.value for s in settings if s.key in _MODEL_ORIGINS}
        if any(s.key in _MODEL_ORIGINS and s.value not in (None, current.get(s.key)) for s in layer):
            settings = [s for s in settings if not s.key.startswith("model.")]
        settings += layer

    tree: dict[str, Any] = {"run": {}, "model": {}, "data": {}, "train": {}, "mlflow": {}}
    for setting in settings:
        _put(tree, setting)
    if "${" not in str(tree["run"].get("dir")):  # So that ${run.name} serves where the name is the default.
        _name_run(tree["run"], default_name)
    interpolate(tree)
    typed = frozenset(setting.key for layer, by_user in layers if by_user for setting in layer)
    _fill_defaults(tree, default_name, settings)
    tree["model"] = _with_base(
        tree["model"], str(tree["run"]["dir"]), sizes, from_recipe=typed.isdisjoint(_MODEL_ORIGINS)
    )
    private: dict[str, str] = {}
    if MARKER.search(repr(tree)):  # Part of the config is a run's, and that run may not be the one that it is for.
        named = [setting.value for setting in settings if setting.key == "run.dir"]
        for folder in dict.fromkeys(map(str, (*folders, *named, tree["run"]["dir"]))):
            private |= read_private(os.path.expanduser(folder))
    try:
        config = Config.model_validate(revealed(tree, private))
    except ValidationError as error:
        raise InputError(explain(error, settings)) from None
    config._typed = typed
    config._markers = {value: marker for marker, value in private.items()}
    return config


def _put(tree: dict[str, Any], setting: Setting) -> None:
    """Writes a setting into the nested `tree`, and creates the sections on the way to it."""
    *path, leaf = setting.key.split(".")
    if not path and leaf != "stages":
        if setting.value:
            raise InputError(f"{setting.origin}: {leaf} is a section; set its keys, as in {leaf}.KEY=VALUE")
        return
    node: Any = tree
    for depth, next_name in enumerate([*path, leaf][1:]):
        slot = _slot(node, path[depth], setting)
        child = node[slot] if isinstance(node, list) else node.get(slot)
        node[slot] = _as_container(".".join(path[: depth + 1]), child, next_name)
        node = node[slot]
    node[_slot(node, leaf, setting)] = setting.value


def _as_container(key: str, value: Any, next_name: str) -> dict[str, Any] | list[Any]:
    """Returns the `value` at `key` as the mapping or list in which a longer key goes on with `next_name`.

    A value in a short form is written out in full, so that it is kept. Any other plain value is dropped.
    """
    name = key.rpartition(".")[2]
    if without_indices(key) in PLUGIN_KEYS and value and not isinstance(value, list):
        plugin = {"class": value} if isinstance(value, str) else value
        is_list_of_one = next_name.isdigit() and not name.isdigit()
        return [plugin] if is_list_of_one else plugin
    if name.isdigit() and isinstance(value, str):  # A source, task or teacher that was given by its path alone.
        return {"path": value}
    is_flag_list = isinstance(value, list) and name in ("options", "srun_options")
    if isinstance(value, dict | list) and not is_flag_list:
        return value
    return [] if next_name.isdigit() else {}


def _slot(node: Any, name: str, setting: Setting) -> Any:
    if not isinstance(node, list):
        return name
    if not name.isdigit() or int(name) >= len(node):
        raise InputError(f"{setting.origin}: {setting.key}: the list has {len(node)} items, counted from 0")
    return int(name)


def _name_run(run: dict[str, Any], default_name: str) -> None:
    if run.get("name") is None:
        run["name"] = Path(os.path.abspath(str(run["dir"]))).name if run.get("dir") else default_name


def _fill_defaults(tree: dict[str, Any], default_name: str, settings: list[Setting]) -> None:
    _name_run(run := tree["run"], default_name)
    if run.get("dir") is None:
        run["dir"] = f"runs/{run['name']}"
    if tree["mlflow"].get("uri") is None:
        tree["mlflow"]["uri"] = os.environ.get(TRACKING_VARIABLE) or None

    if tree.get("rl", {}).get("tasks"):  # A step's padding depends on the layout, and would move the biases.
        tree["train"].setdefault("balancing", "off")

    # Stages set the run's length, unless train.steps is given beside or after them.
    last = [s.key for s in settings if re.fullmatch(r"train\.steps|stages(\.\d+(\.steps)?)?", s.key)][-1:]
    stages = tree.get("stages")
    if stages and isinstance(stages, list) and last != ["train.steps"]:
        try:
            tree["train"]["steps"] = sum(int(float(stage["steps"])) for stage in stages)
        except (KeyError, TypeError, ValueError, OverflowError):
            return  # The schema names the fault.


def _with_base(model: dict[str, Any], run_dir: str, sizes: Sizes, *, from_recipe: bool) -> dict[str, Any]:
    """The model section on top of the sizes of its pretrained folder or its preset.

    A recipe that names both can be read, and planned, before the folder is there.
    """
    pretrained = model.get("pretrained")
    preset = model.get("preset")
    base: dict[str, Any] = {}
    if set(model) >= hf_config.REQUIRED_FIELDS | {"preset", "vision"}:
        return model  # A saved config is complete, and outlives the folder that it began from.
    if isinstance(pretrained, str) and not (from_recipe and preset):
        base = sizes(pretrained, run_dir).model_dump(mode="json")
    elif preset is not None:
        presets: dict[str, Any] = {}
        for setting in parse_file((_HERE / "presets.yaml").read_bytes(), "presets"):
            _put(presets, setting)
        if not isinstance(preset, str) or preset not in presets:
            hint = did_you_mean(str(preset), presets)
            raise InputError(f"model.preset={preset} is not one of {', '.join(presets)}.{hint}")
        base = presets[preset]
    elif not model:
        raise InputError("model.preset is not set. Choose one, or begin the file with a recipe, as in 'extends: tiny'.")
    if isinstance(base.get("vision"), dict) and isinstance(model.get("vision"), dict):
        model = model | {"vision": base["vision"] | model["vision"]}
    return base | model
