"""Draws the plots of the HTML report and of MLflow's artifacts. The only text from a run in them is names."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, PercentFormatter

from k3train.monitoring.format import one_line
from k3train.monitoring.goodput import CATEGORIES, TimeBreakdown
from k3train.monitoring.report.report import Curve, Report
from k3train.rundir.parent import read_parent
from k3train.rundir.scores import score_history

Plot = Callable[[Report], Figure | None]
CATEGORY_COLORS = {
    "training": "#2f9e6e",
    "queue": "#8a9bb0",
    "startup": "#f2b134",
    "save": "#3d85d8",
    "replay": "#9b6bd3",
    "hang": "#d9453d",
    "crash": "#8c2a25",
    "down": "#44403c",
    "rollback": "#e377ad",
    "slow_steps": "#ee7f2d",
    "validation": "#5cc3d1",
    "overhead": "#b5c99a",
    "shutdown": "#b08968",
    "stopped": "#e7e9ee",
}
_TRAINING_COLOR = "#2563c9"
_VALIDATION_COLOR = "#e8833a"
_TEXT_COLOR = "#475063"
_AXIS_COLOR = "#c9ced8"
_DOMAIN_COLORS = ("#2f9e6e", "#9b6bd3", "#8c2a25", "#5cc3d1", "#b08968", "#44403c")
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _AXIS_COLOR,
    "grid.color": "#eceef2",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # Names are the user's text, in which a dollar sign is no formula.
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT_COLOR),
}
_CURVE_POINTS = 500
_PROGRESS_POINTS = 2000
_MAX_NUMBERED_INCIDENTS = 40
_MAX_TICKS = 12
_MAX_DATASETS = 10
_MAX_REWARD_LINES = 10  # In one panel.
_MAX_BENCHMARKS = 16
_BENCHMARKS_IN_A_ROW = 4
_BAND_WIDTH_PIXELS = 1000
_BAND_HEIGHT_PIXELS = 36
_TIME_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
# The titles of the small panels. The first four metrics that a run has are shown.
_SECONDARY_CURVES = {
    "length": "Tokens an answer",
    "staleness": "Staleness, in steps",
    "teacher_gap": "Gap to the teacher",
    "accepted_length": "Accepted length",
    "tokens_per_second": "Tokens a second",
    "grad_norm": "Gradient norm",
    "mfu": "MFU",
    "expert_load": "Busiest expert / mean",
    "lr": "Learning rate",
}


@contextmanager
def drawing() -> Iterator[None]:
    """Applies k3train's style to the block's figures. A name with letters that the font lacks gives no warning."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support .* natively")
        yield


def render(plot: Plot, report: Report, file_format: Literal["svg", "png"]) -> bytes | None:
    """Draws a plot and returns its file's content, or None if the run has no data for it."""
    with drawing():
        figure = plot(report)
        if figure is None:
            return None
        stream = io.BytesIO()
        figure.savefig(stream, format=file_format, dpi=130, metadata={"Date": None} if file_format == "svg" else None)
    return stream.getvalue()


def timeline(report: Report, *, legend: bool = True) -> Figure | None:
    """Plots the step over wall-clock time, with the incidents, above a band that shows where the time went."""
    breakdown = report.breakdown
    if breakdown.wall_seconds <= 0:
        return None
    unit = next((name for name, seconds in _TIME_UNITS.items() if breakdown.wall_seconds >= 2 * seconds), "seconds")
    figure = Figure((11, 2.9 if legend else 2.55))
    bottom = 0.28 if legend else 0.18
    # Each rectangle is (left, bottom, width, height), as shares of the figure.
    progress = figure.add_axes((0.06, bottom + 0.17, 0.925, 0.72 - bottom))
    band = figure.add_axes((0.06, bottom, 0.925, 0.14), sharex=progress)
    _draw_time_band(band, breakdown, unit)
    _draw_progress(progress, report, _TIME_UNITS[unit])
    _draw_incidents(progress, report, _TIME_UNITS[unit])
    if legend:
        visible = [name for name in CATEGORIES if breakdown.seconds[name] >= 0.002 * breakdown.wall_seconds]
        handles = [Patch(color=CATEGORY_COLORS[name], label=name.replace("_", " ")) for name in visible]
        figure.legend(handles=handles, loc="lower center", ncols=len(CATEGORIES), handlelength=1, columnspacing=1.2)
    return figure


def _draw_time_band(axes: Axes, breakdown: TimeBreakdown, unit: str) -> None:
    """Draws an image in which each column of pixels stacks the categories' shares of its slice of time."""
    edges = np.linspace(breakdown.began, breakdown.ended, _BAND_WIDTH_PIXELS + 1)
    spent = breakdown.seconds_until(edges)
    shares = [np.diff(spent[name]) / np.diff(edges) for name in CATEGORIES]
    tops = np.cumsum(shares, axis=0)  # [categories, columns]
    heights = (np.arange(_BAND_HEIGHT_PIXELS) + 0.5) / _BAND_HEIGHT_PIXELS
    palette = to_rgba_array([*(CATEGORY_COLORS[name] for name in CATEGORIES), "white"])
    # A pixel's category is the number of stacked categories that end below it. Above them all it is white.
    pixels = palette[(tops < heights[:, None, None]).sum(1)]  # [rows, columns, 4]
    end = breakdown.wall_seconds / _TIME_UNITS[unit]
    axes.imshow(pixels, extent=(0, end, 0, 1), origin="lower", aspect="auto", interpolation="none")
    axes.set(ylim=(0, 1), yticks=[], xlim=(0, end), xlabel=f"{unit} since the run began")
    axes.spines["left"].set_visible(False)


def _draw_progress(axes: Axes, report: Report, unit_seconds: int) -> None:
    """Draws the step over time, as a line that breaks at each restart and rollback."""
    columns = report.history.columns
    rows = np.arange(len(columns["step"]))
    if len(rows):
        breaks = np.flatnonzero(np.diff(columns["attempt"]) | np.diff(columns["branch"])) + 1
        stride = len(rows) // _PROGRESS_POINTS + 1
        segments = [np.append(segment[::stride], segment[-1]) for segment in np.split(rows, breaks)]
        # matplotlib breaks a line at NaN.
        times = np.concatenate([np.append(columns["time"][segment], np.nan) for segment in segments])
        steps = np.concatenate([np.append(columns["step"][segment], np.nan) for segment in segments])
        axes.plot((times - report.breakdown.began) / unit_seconds, steps, color=_TRAINING_COLOR, linewidth=1.6)
    parent = read_parent(report.history.run)
    axes.set(ylabel="step", ylim=(parent.step if parent else 0, None))
    axes.yaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=EngFormatter(sep=""))
    axes.tick_params(axis="x", bottom=False, labelbottom=False)
    axes.grid(axis="y")


def _draw_incidents(axes: Axes, report: Report, unit_seconds: int) -> None:
    """Marks each incident. If there are few, each gets a line and its number in the report's list."""
    breakdown = report.breakdown
    color = CATEGORY_COLORS["hang"]
    end = breakdown.wall_seconds / unit_seconds
    positions = np.clip([(incident["time"] - breakdown.began) / unit_seconds for incident in report.incidents], 0, end)
    # Incidents within about a thousandth of the axis share one mark.
    marks = np.unique(np.round(positions / end, 3)) * end
    transform = axes.get_xaxis_transform()  # x in data units, and y from 0 to 1.
    if len(positions) > _MAX_NUMBERED_INCIDENTS:
        axes.vlines(marks, 0.94, 1, color, "-", linewidth=0.8, transform=transform)
        return
    axes.vlines(marks, 0, 1, color, ":", linewidth=0.8, transform=transform)
    circle = {"boxstyle": "circle,pad=0.25", "facecolor": color, "linewidth": 0}
    x = -np.inf
    for number, position in enumerate(positions, 1):
        x = max(position, x + 0.02 * end)  # Keeps the circles from overlapping.
        axes.text(x, 1.05, str(number), transform=transform, ha="center", color="white", size=7.5, bbox=circle)


def curves(report: Report) -> Figure | None:
    """Plots the primary metric by step in a large panel, and up to four other metrics beside it."""
    primary_curve = report.curve(report.primary_metric, _CURVE_POINTS)
    if primary_curve is None:
        return None
    figure = Figure((11, 3.9))
    grid = figure.add_gridspec(2, 4, left=0.06, right=0.985, top=0.92, bottom=0.12, hspace=0.5, wspace=0.3)
    primary_axes = figure.add_subplot(grid[:, :2], title=report.primary_metric.capitalize())
    _draw_curve(primary_axes, report, report.primary_metric, primary_curve)
    _draw_undone_and_domains(primary_axes, report)
    primary_axes.set_xlabel("step")
    primary_axes.legend(loc="upper right" if report.primary_metric == "loss" else "best")

    free_cells = [grid[0, 2], grid[0, 3], grid[1, 2], grid[1, 3]]
    for name, title in _SECONDARY_CURVES.items():
        curve = report.curve(name, _CURVE_POINTS // 2) if free_cells else None
        if curve:
            _draw_curve(figure.add_subplot(free_cells.pop(0), title=title), report, name, curve)
    return figure


def _draw_curve(axes: Axes, report: Report, name: str, curve: Curve) -> None:
    """Draws a metric's mean and range, and its validation values if it has any."""
    is_primary = name == report.primary_metric
    axes.fill_between(curve.steps, curve.low, curve.high, color=_TRAINING_COLOR, alpha=0.3, linewidth=0.8)
    marker = "." if len(curve.steps) == 1 else None
    axes.plot(curve.steps, curve.mean, color=_TRAINING_COLOR, linewidth=1.2, marker=marker, label="training")
    axes.xaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(6 if is_primary else 3, steps=[1, 2, 5, 10]))
    formatters = {"tokens_per_second": EngFormatter(sep=""), "mfu": PercentFormatter(1)}
    axes.yaxis.set_major_formatter(formatters.get(name, FuncFormatter(lambda value, _: f"{value:.4g}")))
    if not is_primary and name != "teacher_gap":  # These axes start at the lowest value that the metric can have.
        bottom = 1 if name in ("expert_load", "accepted_length") else 0
        axes.update_datalim([(curve.steps[0], bottom)])
        axes.autoscale_view()
        axes.set_ylim(bottom=bottom)
    if held_out := report.curve(f"val_{name}", 60):
        axes.plot(held_out.steps, held_out.mean, "o", color=_VALIDATION_COLOR, markersize=4, label="validation")
    axes.grid(axis="y")


def _draw_undone_and_domains(axes: Axes, report: Report) -> None:
    """Adds to the primary panel the steps that rollbacks undid, and the reward of each RL domain."""
    for index, undone in enumerate(report.undone_curves(_CURVE_POINTS // 5)):
        label = "undone" if index == 0 else None
        axes.plot(undone.steps, undone.high, color=CATEGORY_COLORS["rollback"], linewidth=1, label=label)
    domains = dict.fromkeys(task.domain for task in report.config.rl.tasks)
    for domain, color in zip(domains, _DOMAIN_COLORS, strict=False):
        label = domain[:24].lstrip("_")  # A legend hides a label that starts with an underscore.
        for key, style, suffix in (("reward", "--", ""), ("val_reward", "x", ", validation")):
            if curve := report.curve(f"{key}/{domain}", _CURVE_POINTS // 10):
                axes.plot(curve.steps, curve.mean, style, color=color, linewidth=1, label=label + suffix)


def reward_details(report: Report) -> Figure | None:
    """Plots the first few named parts of the score, the reward's terms and pass@k, each in a panel if there are any."""
    titles = {"reward_part/": "Parts of the score (x: validation)", "reward_term/": "Terms", "val_pass@": "pass@k"}
    names = {prefix: sorted({*report.names_after(prefix), *report.names_after(f"val_{prefix}")}) for prefix in titles}
    names["val_pass@"] = report.names_after("val_pass@")
    panels = [prefix for prefix in titles if names[prefix]]
    if not panels:
        return None
    figure = Figure((11, 2.8))
    grid = figure.add_gridspec(1, len(panels), left=0.06, right=0.985, top=0.89, bottom=0.17, wspace=0.18)
    for column, prefix in enumerate(panels):
        axes = figure.add_subplot(grid[column], title=titles[prefix], xlabel="step")
        lines = {}
        for index, name in enumerate(names[prefix][:_MAX_REWARD_LINES]):
            for key, style in ((f"val_{prefix}{name}", "x"), (prefix + name, ".-")):
                if curve := report.curve(key, _CURVE_POINTS // 5):
                    size = 5 if style == "x" else 2.5
                    (lines[name],) = axes.plot(curve.steps, curve.mean, style, color=f"C{index}", lw=1.2, ms=size)
        axes.xaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=EngFormatter(sep=""))
        axes.grid(axis="y")
        if lines:
            axes.legend(list(lines.values()), [one_line(name, 24).lstrip("_") for name in lines], fontsize=8)
    return figure


def validation(report: Report) -> Figure | None:
    """Plots the validation loss and the bits per byte of the first few datasets, if any has more than one value."""
    names = report.validated_datasets()[:_MAX_DATASETS]
    if all(len(report.history.validations[f"val_loss/{name}"][0]) < 2 for name in names):
        return None
    figure = Figure((11, 2.8))
    grid = figure.add_gridspec(1, 2, left=0.06, right=0.8, top=0.89, bottom=0.17, wspace=0.18)
    panels = {"val_loss": "Validation loss", "val_bits_per_byte": "Bits per byte"}
    lines = {}
    for column, (key, title) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[column], title=title, xlabel="step")
        for index, name in enumerate(names):
            if curve := report.curve(f"{key}/{name}", _CURVE_POINTS // 5):
                (lines[name],) = axes.plot(curve.steps, curve.mean, ".-", color=f"C{index}", linewidth=1.2)
        axes.xaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=EngFormatter(sep=""))
        axes.grid(axis="y")
        axes.set_visible(bool(axes.lines))
    labels = [one_line(name, 28).lstrip("_") for name in lines]
    figure.legend(list(lines.values()), labels, loc="center left", bbox_to_anchor=(0.81, 0.53))
    return figure


def benchmarks(report: Report) -> Figure | None:
    """Plots the first few benchmark scores that have more than one step, with their standard errors."""
    scored = [(name, by_step) for name, by_step in score_history(report.history.run).items() if len(by_step) > 1]
    scored = scored[:_MAX_BENCHMARKS]
    if not scored:
        return None
    rows = math.ceil(len(scored) / _BENCHMARKS_IN_A_ROW)
    figure = Figure((11, 1.9 * rows))
    margins = {"left": 0.06, "right": 0.985, "top": 1 - 0.16 / rows, "bottom": 0.16 / rows}
    grid = figure.add_gridspec(rows, _BENCHMARKS_IN_A_ROW, hspace=0.5, wspace=0.3, **margins)
    for index, (name, by_step) in enumerate(scored):
        axes = figure.add_subplot(grid[index], title=one_line(name, 30))
        values = np.array([score.value for score in by_step.values()], float)
        errors = np.array([score.stderr or 0 for score in by_step.values()])
        axes.fill_between(list(by_step), values - errors, values + errors, color=_VALIDATION_COLOR, alpha=0.2, lw=0)
        axes.plot(list(by_step), values, ".-", color=_VALIDATION_COLOR, linewidth=1.2)
        axes.xaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.grid(axis="y")
    return figure


def expert_load(report: Report) -> Figure | None:
    """Plots each expert's newest load, relative to its layer's mean, as a heat map."""
    stats = report.model_stats
    if not stats or not stats.expert_load:
        return None
    load = np.array(stats.expert_load, float)  # [layers, experts]
    figure, axes = _heat_map_figure(is_wide=load.shape[1] > 128, left_margin=0.65)
    log_ratio = np.log2(np.maximum(load / load.mean(1, keepdims=True), 1e-3))
    image = axes.imshow(log_ratio, cmap="RdBu_r", norm=Normalize(-2, 2), aspect="auto", interpolation="none")
    rows = range(0, len(load), math.ceil(len(load) / _MAX_TICKS))
    axes.set_yticks(rows, [str(stats.expert_layers[row]) for row in rows])
    axes.set(title=f"Expert load over the mean, step {stats.step}", xlabel="expert", ylabel="layer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    colorbar = figure.colorbar(image, extend="both")
    colorbar.set_ticks(range(-2, 3), labels=["¼×", "½×", "1×", "2×", "4×"])
    return figure


def attn_res(report: Report) -> Figure | None:
    """Plots the newest Attention Residuals (AttnRes) weights: how much each sublayer reads from each earlier block.

    With AttnRes, a sublayer's input is a learned weighted sum of the embedding and the outputs of earlier blocks of
    layers, in place of the usual residual stream.
    """
    stats = report.model_stats
    if not stats or not any(stats.attn_res):
        return None
    weights = np.full((max(map(len, stats.attn_res)), len(stats.attn_res)), np.nan)  # [blocks, sublayers]
    for depth, row in enumerate(stats.attn_res):
        weights[: len(row), depth] = row
    layers = len(stats.attn_res) // 2  # Each layer has two columns, and the output has the last.
    figure, axes = _heat_map_figure(is_wide=layers > 32, left_margin=0.95)
    colors = matplotlib.colormaps["viridis"].with_extremes(bad="white")
    image = axes.imshow(weights, cmap=colors, vmin=0, vmax=1, aspect="auto", origin="lower", interpolation="none")
    blocks = range(0, len(weights), math.ceil(len(weights) / _MAX_TICKS))
    axes.set_yticks(blocks, [f"block {block}" if block else "embedding" for block in blocks])
    ticks = range(0, layers - layers // 16, math.ceil(layers / _MAX_TICKS))  # Leaves room for the label "out".
    axes.set_xticks([*(2 * layer + 0.5 for layer in ticks), 2 * layers], [*map(str, ticks), "out"])
    axes.set(title=f"AttnRes weights by depth, step {stats.step}", xlabel="layer: its attention, then its MLP")
    figure.colorbar(image)
    return figure


def _heat_map_figure(*, is_wide: bool, left_margin: float) -> tuple[Figure, Axes]:
    """Returns a figure with one panel. Sizes are in inches.

    The margins are fixed, because that draws in a third of the time that matplotlib's layout engine takes.
    """
    width = 11 if is_wide else 5.2
    height = 3.6
    right_margin = 0.1
    top_margin = 0.35
    bottom_margin = 0.5
    panel_width = width - left_margin - right_margin
    panel_height = height - top_margin - bottom_margin
    figure = Figure((width, height))
    axes = figure.add_axes((left_margin / width, bottom_margin / height, panel_width / width, panel_height / height))
    return figure, axes
