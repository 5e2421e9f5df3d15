"""Draws a comparison: the training curves, and beside them the scaling laws or else each run's validation loss."""

from __future__ import annotations

import io
import os

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator, NullLocator

from k3train.config.serialize import text_of
from k3train.errors import InputError
from k3train.monitoring.format import one_line
from k3train.monitoring.history import RunHistory
from k3train.monitoring.report.plots import drawing
from k3train.workflows.compare.comparison import Comparison
from k3train.workflows.compare.ladders import Ladder, grouped
from k3train.workflows.compare.results import RunResult, training_flops
from k3train.workflows.compare.text import multiplier_text

_FORMATS = ("png", "svg", "pdf")
_CURVE_POINTS = 50
_MOST_LABELS = 12
_LONGEST_LABEL = 60


def format_of(file: str) -> str:
    """Returns the format that a plot's file name asks for."""
    suffix = os.path.splitext(file)[1].removeprefix(".").lower()
    if suffix not in _FORMATS:
        raise InputError(f"--plot {file} must end in .png, .svg or .pdf")
    return suffix


def render(comparison: Comparison, file_format: str) -> bytes:
    """Returns the plot as a file's content."""
    with drawing():
        figure = Figure((12, 4.8), layout="constrained")
        curves, results = figure.subplots(1, 2)
        has_ladders = any(ladder.points for ladder in comparison.ladders)
        if has_ladders:
            groups = {ladder.name: [run.result for run in ladder.runs] for ladder in comparison.ladders}
            _draw_laws(results, comparison)
        else:
            groups = _groups_of_seeds(comparison)
            _draw_losses(results, groups, comparison.options.metric)
        _draw_curves(curves, groups, by_compute=has_ladders)
        if any(" not comparable" in note for note in comparison.notes):
            figure.supxlabel("These validation losses are not comparable. k3 compare says why.", color="#d9453d")
        stream = io.BytesIO()
        figure.savefig(stream, format=file_format, dpi=130)
    return stream.getvalue()


def _groups_of_seeds(comparison: Comparison) -> dict[str, list[RunResult]]:
    """Returns the runs that differ only in their seed, by their settings or, if those are many, the first's name."""
    keys = [key for key in comparison.runs[0].settings if key != "run.seed"]
    groups = {}
    for runs in grouped(comparison.runs, lambda run: str([run.settings[key] for key in keys])):
        name = " ".join(f"{key}={text_of(runs[0].settings[key])}" for key in keys)
        groups[name if 0 < len(name) <= _LONGEST_LABEL else runs[0].name] = [run.result for run in runs]
    return groups


def _label(text: str) -> str:
    return one_line(text, _LONGEST_LABEL).lstrip("_")  # A legend leaves out a label that begins with _.


def _draw_curves(axes: Axes, groups: dict[str, list[RunResult]], *, by_compute: bool) -> None:
    """Draws the training losses against tokens or, so that the sizes of a ladder lie apart, against compute."""
    for index, (name, results) in enumerate(groups.items()):
        for result in results:
            label = _label(name) if result is results[0] else None
            steps, losses = _curve(result)
            counts = result.counts
            work = [training_flops(result.config, step, counts) if by_compute else counts.until(step) for step in steps]
            xs = [each or np.nan for each in work]
            axes.plot(xs, losses, color=f"C{index}", linewidth=1, alpha=0.8, label=label)
    axes.set(title="Training loss", xlabel="Tokens", ylabel="loss")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if by_compute:
        _use_compute_axis(axes)
    axes.grid()
    if len(groups) <= _MOST_LABELS:
        axes.legend(loc="upper right")


def _use_compute_axis(axes: Axes) -> None:
    axes.set(xscale="log", xlabel="Training FLOPs")
    low, high = axes.get_xlim()
    factors = (1,) if high > 300 * low else (1, 2, 5)
    ticks = [factor * 10.0**power for power in range(40) for factor in factors]
    axes.set_xticks([tick for tick in ticks if low <= tick <= high] or [low, high])
    axes.xaxis.set_major_formatter(FormatStrFormatter("%.2g"))
    axes.xaxis.set_minor_locator(NullLocator())


def _curve(result: RunResult) -> tuple[list[int], list[float]]:
    """Returns a run's steps and losses, as means over stretches of steps. Steps that were undone are left out."""
    history = RunHistory(result.run).update()
    rerun, undone = history.rerun_and_undone()
    rows = np.flatnonzero(~rerun & ~undone & np.isfinite(history.columns["loss"]))
    stretches = np.array_split(rows, min(len(rows), _CURVE_POINTS)) if len(rows) else []
    steps = [round(float(history.columns["step"][stretch].mean())) for stretch in stretches]
    losses = [float(history.columns["loss"][stretch].mean()) for stretch in stretches]
    return steps, losses


def _draw_losses(axes: Axes, groups: dict[str, list[RunResult]], metric: str) -> None:
    """Draws a row for each group, with a dot for each seed. That of a run which has not finished is hollow."""
    for index, results in enumerate(groups.values()):
        for result in results:
            fill = None if result.state == "finished" else "none"
            axes.plot(result.validation.get(metric) or np.nan, index, "o", color=f"C{index}", markerfacecolor=fill)
    axes.set_yticks(range(len(groups)), [_label(name) for name in groups], fontsize=min(9, 250 / len(groups)))
    axes.set(title="Last validation, of each seed", xlabel=f"{metric} (hollow: not finished)")
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.grid()


def _draw_laws(axes: Axes, comparison: Comparison) -> None:
    metric = comparison.options.metric
    for index, ladder in enumerate(comparison.ladders):
        _draw_ladder(axes, ladder, metric, f"C{index}")
    axes.set(title="Loss against compute, with 95% intervals", yscale="log", ylabel=metric)
    _use_compute_axis(axes)
    axes.yaxis.set_major_locator(MaxNLocator(8))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%.4g"))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.grid()
    if len(comparison.ladders) <= _MOST_LABELS:
        axes.legend(loc="upper right")
    lines = [
        f"{_label(each['ladder'])}: compute multiplier {multiplier_text(each)}"
        for each in comparison.multipliers[:_MOST_LABELS]
        if each["value"]
    ]
    axes.text(0.02, 0.02, "\n".join(lines), transform=axes.transAxes)


def _draw_ladder(axes: Axes, ladder: Ladder, metric: str, color: str) -> None:
    """Draws a dot for each fitted run, a cross for each finished one that another has beaten, and the law's band."""
    fitted = [run for _, runs in ladder.points for run in runs]
    beaten = [run for run in ladder.runs if run.final(metric) and run not in fitted]
    for runs, marker, label in ((fitted, "o", _label(ladder.name)), (beaten, "x", None)):
        flops = [run.result.flops or 0.0 for run in runs]
        axes.plot(flops, [run.final(metric) or 0.0 for run in runs], marker, markersize=4, color=color, label=label)
    if law := ladder.law:
        grid = np.geomspace(law.points[0].flops, law.points[-1].flops, 60)
        band = [law.loss_at(each) for each in grid]
        axes.plot(grid, [each.value for each in band], color=color, linewidth=1.2)
        lows, highs = np.array([(each.low, each.high) for each in band]).T
        axes.fill_between(grid, lows, highs, color=color, alpha=0.15, linewidth=0)
