"""Lays out the result of ``k3 compare`` for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from k3train.cli.render.table import table
from k3train.config.serialize import text_of
from k3train.config.source_names import folder_names
from k3train.monitoring.format import amount, number, one_line
from k3train.workflows.compare.ladders import grouped
from k3train.workflows.compare.settings import varying
from k3train.workflows.compare.text import law_text, multiplier_text

Row = dict[str, Any]
_MOST_SETTING_COLUMNS = 4
_MOST_DATASET_COLUMNS = 12
_LONGEST_VALUE = 48
_MIXTURE_KEYS = ("data.sources", "data.validation")
_DATASET_LOSS = "val_loss/"


def comparison_text(comparison: dict[str, Any]) -> str:
    """Returns the text for what ``k3 compare --json`` prints."""
    runs = comparison["runs"]
    keys = comparison["settings"]
    by_size = _keys_by_size(runs, keys) if len(keys) > _MOST_SETTING_COLUMNS else []
    blocks = [_runs_table(runs, [key for key in keys if key not in by_size], comparison["metric"], bool(by_size))]
    if by_size:
        firsts = [group[0] for group in grouped(runs, lambda run: run["size"])]
        rows = [[key, *(_value(run, key) for run in firsts)] for key in by_size]
        blocks.append(table([["size", *(run["size"] for run in firsts)], *rows]))
    blocks.append(_datasets_table(runs))
    blocks.append([f"note: {note}" for note in comparison["notes"]])
    blocks += [_ladder_lines(ladder, comparison["metric"]) for ladder in comparison["ladders"]]
    blocks += [_multiplier_lines(multiplier) for multiplier in comparison["multipliers"]]
    if any(ladder["fit"] for ladder in comparison["ladders"]):
        blocks.append(["In brackets are 95% intervals. The fits say nothing of compute outside their range."])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _keys_by_size(runs: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """Returns the settings that have one value at each size. They get a table of their own."""
    groups = [[run["settings"] for run in group] for group in grouped(runs, lambda run: run["size"])]
    return [key for key in keys if not any(varying(group, [key]) for group in groups)]


def _value(run: Row, key: str) -> str:
    value = run["settings"][key]
    if key in _MIXTURE_KEYS and len(text_of(value)) > _LONGEST_VALUE and isinstance(value, list):
        return one_line(_short_mixture(value), 2 * _LONGEST_VALUE)
    return one_line(text_of(value), _LONGEST_VALUE)


def _short_mixture(sources: Sequence[Row]) -> str:
    """Returns datasets by their names and weights. Their paths would often be cut before they differ."""
    names = folder_names(source["path"] for source in sources)
    weights = ["" if source.get("weight") is None else f":{source['weight']:g}" for source in sources]
    return ",".join(
        (source.get("name") or names[source["path"]]) + weight for source, weight in zip(sources, weights, strict=True)
    )


def _datasets_table(runs: Sequence[Row]) -> list[str]:
    """Returns each run's validation loss by dataset, unless that would repeat ``val_loss`` or be too wide."""
    keys = list(dict.fromkeys(key for run in runs for key in run if key.startswith(_DATASET_LOSS)))
    if not 1 < len(keys) <= _MOST_DATASET_COLUMNS:
        return []
    header = ["val_loss of", *(one_line(key.removeprefix(_DATASET_LOSS), _LONGEST_VALUE) for key in keys)]
    rows = [[run["name"], *(_at_step(run.get(key), run["val_step"], run) for key in keys)] for run in runs]
    return table([header, *rows], right=range(1, len(header)))


def _runs_table(runs: Sequence[Row], keys: Sequence[str], metric: str, with_size: bool) -> list[str]:
    def column(title: str, key: str, text: Callable[[Any], str]) -> list[str]:
        return [title, *("-" if run.get(key) is None else text(run[key]) for run in runs)]

    labels = [
        column("run", "name", str),
        *([column("size", "size", str)] if with_size else []),
        *([key, *(_value(run, key) for run in runs)] for key in keys if key != "train.steps"),
        ["state", *("diverged" if run["diverged"] else run["state"] for run in runs)],
    ]
    logged = dict.fromkeys(key for run in runs for key in run if key.startswith("val_") and run[key] is not None)
    # The metrics of each dataset are many, and get a table of their own.
    shown = [key for key in logged if key == metric or (key != "val_step" and "/" not in key)]
    scores = dict.fromkeys(name for run in runs for name in run["benchmarks"])
    figures = [
        ["step", *(_progress(run) for run in runs)],
        column("active", "active_parameters", amount),
        column("tokens", "tokens", amount),
        column("FLOPs", "flops", "{:.2e}".format),
        column("tokens/s", "tokens_per_second", amount),
        column("loss", "loss", number),
        *([key, *(_at_step(run.get(key), run["val_step"], run) for run in runs)] for key in shown),
        *([name, *(_score(run, name) for run in runs)] for name in scores),
    ]
    return table(zip(*labels, *figures, strict=True), right=range(len(labels), len(labels) + len(figures)))


def _progress(run: Row) -> str:
    return str(run["step"]) if run["step"] == run["steps"] else f"{run['step']}/{run['steps']}"


def _score(run: Row, name: str) -> str:
    score = run["benchmarks"].get(name, {})
    return _at_step(score.get("value"), score.get("step"), run)


def _at_step(value: float | None, step: int | None, run: Row) -> str:
    """Returns a figure, with its step if that is not the run's last."""
    if value is None:
        return "-"
    return number(value) if step == run["step"] else f"{number(value)} at {step}"


def _ladder_lines(ladder: Row, metric: str) -> list[str]:
    points = ladder["points"]
    lines = [f"Ladder {ladder['name']}"]
    if ladder["fit"]:
        lines[0] += f": {len(points)} points from {points[0]['flops']:.2e} to {points[-1]['flops']:.2e} FLOPs"
        lines.append(f"  {law_text(ladder['fit'], metric)}")
    return lines + [f"  {note}" for note in ladder["notes"]]


def _multiplier_lines(multiplier: Row) -> list[str]:
    title = f"Compute multiplier of {multiplier['ladder']} over {multiplier['baseline']}"
    if multiplier["reason"]:
        return [f"{title}: none, since {multiplier['reason']}"]
    is_clear = multiplier["low"] is not None and not multiplier["low"] <= 1 <= multiplier["high"]
    return [
        f"{title}: {multiplier_text(multiplier)}",
        f"  For that loss, {multiplier['baseline']} needs {multiplier['value']:.3g} times the compute."
        + ("" if is_clear else " The interval includes 1, so these runs show no difference."),
        f"  At the ends of the losses that both reach: {'; '.join(map(multiplier_text, multiplier['ends']))}",
    ]
