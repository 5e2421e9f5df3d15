"""Builds a `Config` from a recipe or file, what it extends, and overrides."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from k3train.config import hf_config
from k3train.config.architecture import ModelConfig
from k3train.config.deferred import MARKER
from k3train.config.errors import check_known, explain
from k3train.config.interpolation import interpolate
from k3train.config.lengths import FindState, Start, State, resolve_lengths
from k3train.config.lora_checks import has_mxfp4_experts
from k3train.config.plugins import PLUGIN_KEYS
from k3train.config.private import revealed, without_indices
from k3train.config.private_file import read_private
from k3train.config.schema import Config
from k3train.config.secrets import TRACKING_VARIABLE
from k3train.config.serialize import as_yaml, escape
from k3train.config.units import sources_of, with_implied
from k3train.config.yaml_reader import Setting, parse_file, parse_override, read_file
from k3train.errors import InputError, did_you_mean
from k3train.storage import StoragePath, locate

_HERE = Path(__file__).parent
_MODEL_ORIGINS = ("model.preset", "model.pretrained")
# Returns the sizes of a pretrained model, given ``model.pretrained`` and ``run.dir``.
Sizes = Callable[[str, str], ModelConfig]


class _Layer(NamedTuple):
    """The settings of one recipe, one file, or the command line. Later layers override earlier ones."""

    settings: list[Setting]
    by_user: bool  # False for a built-in recipe and for a saved run.


def _sizes_of_hf_folder(path: str, run_dir: str) -> ModelConfig:
    return hf_config.read_config(locate(path))


def _no_state(run_dir: str) -> None:
    return None


def recipes() -> dict[str, str]:
    """Returns the names of the built-in recipes, each with the comment on its first line."""
    paths = sorted((_HERE / "recipes").glob("*.yaml"), key=lambda path: path.stem)
    return {path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for path in paths}


def load_config(
    source: str | os.PathLike[str],
    overrides: Iterable[str | Setting] = (),
    sizes: Sizes = _sizes_of_hf_folder,
    *,
    find_state: FindState = _no_state,
    needs_data: bool = True,
) -> Config:
    """Loads a recipe or a YAML file, and applies ``key=value`` overrides to it.

    By default ``model.pretrained`` must be a folder in Hugging Face format, and lengths in tokens are those of a new
    run. `k3train.load_config` passes `sizes` that can also read a run or a checkpoint, and a `find_state` by which
    the tokens that the run has had count. Unless it `needs_data`, the config may lack ``data.sources``.
    """
    name = os.fspath(source)
    layers = _read_layers(name, None, ())
    default_name = name if name in recipes() else Path(name).stem
    folders = [os.path.dirname(name)]
    return _resolve(layers, overrides, default_name, sizes, Start(find_state), folders, needs_data=needs_data)


def load_saved(
    path: Path,
    overrides: Iterable[str] = (),
    sizes: Sizes = _sizes_of_hf_folder,
    *,
    find_state: FindState = _no_state,
    branch_from: State | None = None,
) -> Config:
    """Loads the config that is saved in a run directory. The directory may have moved since.

    Overrides that change a length or a batch need the checkpoint from which the run goes on: `find_state` gives its
    state for a resume, and `branch_from` is its state for a branch.
    """
    saved = [s for s in parse_file(path.read_bytes(), str(path)) if s.key != "run.dir"]
    saved.append(Setting("run.dir", escape(str(path.parent)), str(path)))
    start = _saved_start(find_state, branch_from)
    return _resolve([_Layer(saved, by_user=False)], overrides, path.parent.name, sizes, start)


def with_overrides(
    config: Config,
    overrides: Iterable[str],
    folders: Sequence[str] = (),
    *,
    sizes: Sizes = _sizes_of_hf_folder,
    find_state: FindState = _no_state,
    branch_from: State | None = None,
) -> Config:
    """Returns a config with overrides applied.

    Private values come from the config's run directory, or from `folders` if the run has moved there. The other
    arguments are those of `load_saved`.
    """
    layer = _Layer(parse_file(as_yaml(config).encode(), "the saved config"), by_user=False)
    start = _saved_start(find_state, branch_from)
    return _resolve([layer], overrides, config.run.name, sizes, start, folders)


def _saved_start(find_state: FindState, branch_from: State | None) -> Start:
    if branch_from:
        return Start(lambda _: branch_from, is_saved=True, is_branch=True)
    return Start(find_state, is_saved=True)


def from_dict(values: dict[str, Any]) -> Config:
    """Rebuilds a config from `serialize.as_dict` or `serialize.as_message`. Only the second has private values."""
    private = values.get("private", {})
    config = Config.model_validate(revealed({key: values[key] for key in values if key != "private"}, private))
    config._markers = {value: marker for marker, value in private.items()}
    return config


def _read_layers(name: str, parent: StoragePath | None, seen: tuple[str, ...]) -> list[_Layer]:
    """Returns the layers of a recipe or file: first those of what it extends, then its own.

    `parent` is the folder of the file that extends it, and `seen` has the files on the way here.
    """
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
    label = str(file) if parent else name
    settings = read_file(file, f"recipe {name}" if builtin else label)
    below = []
    for setting in settings:
        if setting.key == "extends" and setting.value is not None:
            if not isinstance(setting.value, str):
                raise InputError(f"{setting.origin}: extends takes the name of one recipe or file")
            below = _read_layers(setting.value, file.parent, (*seen, str(file)))
    own = [setting for setting in settings if setting.key != "extends"]
    return [*below, _Layer(own, by_user=not builtin)]


def _resolve(
    layers: list[_Layer],
    overrides: Iterable[str | Setting],
    default_name: str,
    sizes: Sizes,
    start: Start,
    folders: Sequence[str] = (),
    *,
    needs_data: bool = True,
) -> Config:
    """Merges the layers and overrides, interpolates them, fills in the defaults and validates the result.

    `default_name` names a run that has neither a name nor a directory. `folders` may hold its private values.
    """
    layers = [*layers, _Layer(_parse_overrides(overrides), by_user=True)]
    given = _merge(layers)
    settings = with_implied(given)
    # The keys that the user gave, for `Config.was_typed`.
    typed = frozenset(setting.key for layer in layers if layer.by_user for setting in layer.settings)

    tree: dict[str, Any] = {"run": {}, "model": {}, "data": {}, "train": {}, "mlflow": {}}
    for setting in settings:
        _put(tree, setting)
    if "${" not in str(tree["run"].get("dir")):  # Naming the run now lets ${run.name} refer to a default name.
        _name_run(tree["run"], default_name)
    interpolate(tree)
    _fill_defaults(tree, default_name)
    from_recipe = typed.isdisjoint(_MODEL_ORIGINS)
    tree["model"] = _with_base_sizes(tree["model"], str(tree["run"]["dir"]), sizes, from_recipe=from_recipe)
    # A saved config has what was found out about its base, which may be slow to reach by now, or gone.
    _fill_lora_defaults(tree, reads_base=not start.is_saved or bool(typed & {"model.pretrained", "train.lora.rank"}))

    private = _read_private_values(tree, settings, folders)
    try:
        config = Config.model_validate(revealed(tree, private), context={"needs_data": needs_data})
    except ValidationError as error:
        raise InputError(explain(error, settings)) from None
    config._typed = typed
    config._markers = {value: marker for marker, value in private.items()}
    return resolve_lengths(config, sources_of(given), start)


def _parse_overrides(overrides: Iterable[str | Setting]) -> list[Setting]:
    if isinstance(overrides, str):
        overrides = [overrides]
    settings = []
    for override in overrides:
        settings += parse_override(override) if isinstance(override, str) else [override]
    return settings


def _merge(layers: list[_Layer]) -> list[Setting]:
    """Returns the settings of all layers in order. A layer that names another model drops earlier model settings."""
    settings: list[Setting] = []
    for layer in layers:
        for setting in layer.settings:
            check_known(setting)
        current = {setting.key: setting.value for setting in settings if setting.key in _MODEL_ORIGINS}
        named = [setting for setting in layer.settings if setting.key in _MODEL_ORIGINS]
        if any(setting.value not in (None, current.get(setting.key)) for setting in named):
            settings = [setting for setting in settings if not setting.key.startswith("model.")]
        settings += layer.settings
    return settings


def _read_private_values(tree: dict[str, Any], settings: list[Setting], folders: Sequence[str]) -> dict[str, str]:
    """Returns the values behind the markers in `tree`.

    A run's saved config may be reused for a new run, so every ``run.dir`` that a layer has named is searched.

    A marker is the placeholder that a saved config has in place of a value that may be secret; see `private.py`.
    """
    private: dict[str, str] = {}
    if MARKER.search(repr(tree)):
        run_dirs = [setting.value for setting in settings if setting.key == "run.dir"]
        for folder in dict.fromkeys(map(str, (*folders, *run_dirs, tree["run"]["dir"]))):
            private |= read_private(os.path.expanduser(folder))
    return private


def _put(tree: dict[str, Any], setting: Setting) -> None:
    """Writes a setting into the nested `tree`, and creates the sections on the way to it."""
    *path, leaf = setting.key.split(".")
    if not path and leaf != "stages":
        if setting.value:
            raise InputError(f"{setting.origin}: {leaf} is a section; set its keys, as in {leaf}.KEY=VALUE")
        return
    node: Any = tree
    # Each container is made by looking one name ahead: a number calls for a list, and any other name for a mapping.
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
    # Slurm options given as [--mem=0] cannot take a key, so a longer key replaces the list.
    is_flag_list = isinstance(value, list) and name in ("options", "srun_options")
    if isinstance(value, dict | list) and not is_flag_list:
        return value
    return [] if next_name.isdigit() else {}


def _slot(node: Any, name: str, setting: Setting) -> Any:
    """Returns `name` as a key of a mapping, or as a checked index of a list."""
    if not isinstance(node, list):
        return name
    if not name.isdigit() or int(name) >= len(node):
        raise InputError(f"{setting.origin}: {setting.key}: the list has {len(node)} items, counted from 0")
    return int(name)


def _name_run(run: dict[str, Any], default_name: str) -> None:
    """Gives a run without a name that of its directory, or else `default_name`."""
    if run.get("name") is None:
        run["name"] = Path(os.path.abspath(str(run["dir"]))).name if run.get("dir") else default_name


def _fill_defaults(tree: dict[str, Any], default_name: str) -> None:
    """Sets the defaults that depend on other settings or on the environment."""
    run = tree["run"]
    _name_run(run, default_name)
    if run.get("dir") is None:
        run["dir"] = f"runs/{run['name']}"
    if tree["mlflow"].get("uri") is None:
        tree["mlflow"]["uri"] = os.environ.get(TRACKING_VARIABLE) or None

    if tree.get("rl", {}).get("tasks"):  # An RL step's padding depends on the layout, and would move the router biases.
        tree["train"].setdefault("balancing", "off")


def _fill_lora_defaults(tree: dict[str, Any], *, reads_base: bool) -> None:
    """Under LoRA, turns off what could only change the base, and keeps a base that is in MXFP4 packed."""
    lora = tree["train"].get("lora")
    if not isinstance(lora, dict) or lora.get("rank") is None:
        return
    tree["train"].setdefault("balancing", "off")
    tree.setdefault("optim", {}).setdefault("qk_clip", None)
    pretrained = tree["model"].get("pretrained")
    if reads_base and lora.get("packed_base") is None and isinstance(pretrained, str) and has_mxfp4_experts(pretrained):
        lora["packed_base"] = True


def _with_base_sizes(model: dict[str, Any], run_dir: str, sizes: Sizes, *, from_recipe: bool) -> dict[str, Any]:
    """Returns the model section on top of the sizes of its pretrained folder or its preset.

    A recipe that names both uses the preset, so that it can be read and planned before the folder is there.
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
