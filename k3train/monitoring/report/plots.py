"""The pictures of the report and of MLflow's artifacts. No text from a run's logs or data gets into them."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, PercentFormatter

from k3train.monitoring.goodput import USES
from k3train.monitoring.report.report import Report

COLOURS = {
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
_LINE = "#2563c9"
_SECOND = "#e8833a"
_INK = "#475063"
_FAINT = "#c9ced8"
_DOMAIN_COLOURS = ("#2f9e6e", "#9b6bd3", "#8c2a25", "#5cc3d1", "#b08968", "#44403c")
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _FAINT,
    "grid.color": "#eceef2",
    "legend.frameon": False,
    "svg.fonttype": "none",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
_POINTS = 500
_MOST_NUMBERS = 40
_BAND_PIXELS = 36
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_CURVES = {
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


def draw(picture: Callable[[Report], Figure | None], report: Report, kind: str) -> bytes | None:
    """As `svg` or `png`; or nothing, if the run has no data for it."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        if (figure := picture(report)) is None:
            return None
        stream = io.BytesIO()
        figure.savefig(stream, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return stream.getvalue()


def _panel(width: float, height: float, left: float, right: float, top: float, bottom: float) -> Axes:
    """All in inches. Fixed margins draw in a third of the time of a layout engine."""
    box = left / width, bottom / height, 1 - (left + right) / width, 1 - (top + bottom) / height
    return Figure((width, height)).add_axes(box)


def timeline(report: Report, *, legend: bool = True) -> Figure | None:
    """What each moment went to, and how far the run was. Incidents have the numbers of their list."""
    account = report.account
    columns = report.history.columns
    if account.wall_seconds <= 0:
        return None
    unit, size = next(item for item in _UNITS if account.wall_seconds >= 2 * item[1] or item[1] == 1)
    figure = Figure((11, 2.9 if legend else 2.55))
    foot = 0.28 if legend else 0.18
    progress = figure.add_axes((0.06, foot + 0.17, 0.925, 0.72 - foot))
    band = figure.add_axes((0.06, foot, 0.925, 0.14), sharex=progress)
    edges = np.linspace(account.began, account.ended, 1001)
    spent = account.until(edges)
    places = (edges - account.began) / size
    ceilings = np.cumsum([np.diff(spent[use]) / np.diff(edges) for use in USES], axis=0)
    heights = (np.arange(_BAND_PIXELS) + 0.5) / _BAND_PIXELS
    palette = to_rgba_array([*(COLOURS[use] for use in USES), "white"])
    pixels = palette[(ceilings < heights[:, None, None]).sum(1)]
    band.imshow(pixels, extent=(0, places[-1], 0, 1), origin="lower", aspect="auto", interpolation="none")
    band.set(ylim=(0, 1), yticks=[], xlim=(0, places[-1]), xlabel=f"{unit} since the run began")
    band.spines["left"].set_visible(False)

    rows = np.arange(len(columns["step"]))
    breaks = np.flatnonzero(np.diff(columns["attempt"]) | np.diff(columns["branch"])) + 1
    shown = [part[np.r_[0 : len(part) : len(rows) // 2000 + 1, -1]] for part in np.split(rows, breaks) if len(part)]
    if shown:
        times = np.concatenate([np.append(columns["time"][part] - account.began, np.nan) for part in shown])
        steps = np.concatenate([np.append(columns["step"][part], np.nan) for part in shown])
        progress.plot(times / size, steps, color=_LINE, linewidth=1.6)
    progress.set(ylabel="step", ylim=(0, None))
    progress.yaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=EngFormatter(sep=""))
    progress.tick_params(axis="x", bottom=False, labelbottom=False)
    progress.grid(axis="y")

    moments = np.clip([incident["time"] - account.began for incident in report.incidents], 0, account.wall_seconds)
    above = progress.get_xaxis_transform()
    marks = np.unique(np.round(moments / account.wall_seconds, 3)) * places[-1]
    few = len(moments) <= _MOST_NUMBERS
    progress.vlines(marks, 0 if few else 0.94, 1, COLOURS["hang"], ":" if few else "-", linewidth=0.8, transform=above)
    free_from = -np.inf
    for number, moment in enumerate(moments if few else (), 1):
        place = max(moment / size, free_from)
        free_from = place + 0.02 * places[-1]
        disc = {"boxstyle": "circle,pad=0.25", "facecolor": COLOURS["hang"], "linewidth": 0}
        progress.text(place, 1.05, str(number), transform=above, ha="center", color="white", size=7.5, bbox=disc)
    if legend:
        visible = [use for use in USES if account.seconds[use] >= 0.002 * account.wall_seconds]
        keys = [Patch(color=COLOURS[use], label=use.replace("_", " ")) for use in visible]
        figure.legend(handles=keys, loc="lower center", ncols=len(USES), handlelength=1, columnspacing=1.2)
    return figure


def curves(report: Report) -> Figure | None:
    first = report.headline
    if (main := report.curve(first, _POINTS)) is None:
        return None
    others = [(name, curve) for name in _CURVES if (curve := report.curve(name, _POINTS // 2))][:4]
    figure = Figure((11, 3.9))
    grid = figure.add_gridspec(2, 4, left=0.06, right=0.985, top=0.92, bottom=0.12, hspace=0.5, wspace=0.3)
    places = [grid[:, :2], *(grid[index // 2, 2 + index % 2] for index in range(len(others)))]
    for place, (name, curve) in zip(places, [(first, main), *others], strict=True):
        axes = figure.add_subplot(place, title=_CURVES.get(name, first.capitalize()))
        axes.fill_between(curve.steps, curve.low, curve.high, color=_LINE, alpha=0.3, linewidth=0.8)
        dot = "." if len(curve.steps) == 1 else None
        axes.plot(curve.steps, curve.mean, color=_LINE, linewidth=1.2, marker=dot, label="training")
        axes.xaxis.set(major_locator=MaxNLocator(4, integer=True), major_formatter=EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(6 if name == first else 3, steps=[1, 2, 5, 10]))
        plain = FuncFormatter(lambda value, _: f"{value:.4g}")
        axes.yaxis.set_major_formatter(
            {"tokens_per_second": EngFormatter(sep=""), "mfu": PercentFormatter(1)}.get(name, plain)
        )
        if name not in (first, "teacher_gap"):
            axes.update_datalim([(curve.steps[0], bottom := int(name in ("expert_load", "accepted_length")))])
            axes.autoscale_view()
            axes.set_ylim(bottom=bottom)
        if validation := report.curve(f"val_{name}", 60):
            axes.plot(validation.steps, validation.mean, "o", color=_SECOND, markersize=4, label="validation")
        axes.grid(axis="y")
    axes = figure.axes[0]
    for index, undone in enumerate(report.undone(_POINTS // 5)):
        axes.plot(undone.steps, undone.high, color=COLOURS["rollback"], linewidth=1, label=None if index else "undone")
    domains = dict.fromkeys(task.domain for task in report.config.rl.tasks)
    for domain, colour in zip(domains, _DOMAIN_COLOURS, strict=False):
        for key, mark, words in (("reward", "--", ""), ("val_reward", "x", ", validation")):
            if own := report.curve(f"{key}/{domain}", _POINTS // 10):
                axes.plot(own.steps, own.mean, mark, color=colour, linewidth=1, label=domain[:24].lstrip("_") + words)
    axes.set_xlabel("step")
    axes.legend(loc="upper right" if first == "loss" else "best")
    return figure


def expert_load(report: Report) -> Figure | None:
    if not (reading := report.reading) or not reading.expert_load:
        return None
    load = np.array(reading.expert_load, float)
    axes = _panel(5.2 if load.shape[1] <= 128 else 11, 3.6, 0.65, 0.1, 0.35, 0.5)
    share = np.log2(np.maximum(load / load.mean(1, keepdims=True), 1e-3))
    image = axes.imshow(share, cmap="RdBu_r", norm=Normalize(-2, 2), aspect="auto", interpolation="none")
    rows = range(0, len(load), -(-len(load) // 12))
    axes.set_yticks(rows, [str(reading.expert_layers[row]) for row in rows])
    axes.set(title=f"Expert load over the mean, step {reading.step}", xlabel="expert", ylabel="layer")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    bar = axes.figure.colorbar(image, extend="both")
    bar.set_ticks(range(-2, 3), labels=["¼×", "½×", "1×", "2×", "4×"])
    return cast(Figure, axes.figure)


def attn_res(report: Report) -> Figure | None:
    if not (reading := report.reading) or not any(reading.attn_res):
        return None
    weights = np.full((max(map(len, reading.attn_res)), len(reading.attn_res)), np.nan)
    for depth, row in enumerate(reading.attn_res):
        weights[: len(row), depth] = row
    layers = len(reading.attn_res) // 2
    axes = _panel(5.2 if layers <= 32 else 11, 3.6, 0.95, 0.1, 0.35, 0.5)
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="white")
    image = axes.imshow(weights, cmap=colours, vmin=0, vmax=1, aspect="auto", origin="lower", interpolation="none")
    sources = range(0, len(weights), -(-len(weights) // 12))
    axes.set_yticks(sources, [f"block {source}" if source else "embedding" for source in sources])
    ticks = range(0, layers - layers // 16, -(-layers // 12))
    axes.set_xticks([*(2 * layer + 0.5 for layer in ticks), 2 * layers], [*map(str, ticks), "out"])
    axes.set(title=f"AttnRes weights by depth, step {reading.step}", xlabel="layer: its attention, then its MLP")
    axes.figure.colorbar(image)
    return cast(Figure, axes.figure)
