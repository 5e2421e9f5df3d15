"""Renders the report for a terminal, with curves drawn in Braille characters."""

from __future__ import annotations

import textwrap
import time
from typing import Any

import numpy as np

from k3train.monitoring.format import amount, one_line, precise_duration, primary_metric_text
from k3train.monitoring.primary_metric import secondary_metric_phrases, validation_phrases
from k3train.monitoring.report.incidents import Incident
from k3train.monitoring.report.report import Curve, Report, time_rows

_BAR_WIDTH = 20
_AXIS_WIDTH = 9  # For the labels of a plot's y axis.
_MAX_INCIDENTS = 20
_SECONDARY_PLOTS = {
    "length": "Tokens an answer",
    "teacher_gap": "Gap to the teacher",
    "accepted_length": "Accepted length",
    "tokens_per_second": "Tokens a second",
}
_PLOTTED_FROM_ZERO = ("length", "tokens_per_second")
# A Braille character has 4 rows of 2 dots. Its code point is the blank one's plus the bit of each dot that is set.
_BRAILLE_BLANK = 0x2800
_BRAILLE_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


def as_text(report: Report, width: int, *, unicode: bool) -> str:
    """Returns the report for a terminal of `width` columns. Without `unicode`, it draws with ASCII only."""
    summary = report.summary()
    width = min(max(width, 60), 120)
    plot_width = width - _AXIS_WIDTH - 2
    lines = [*_header(summary), "", *_time_table(summary, width, unicode)]
    lines += _plot(report, report.primary_metric, report.primary_metric.capitalize(), plot_width, 8, unicode)
    for name, title in _SECONDARY_PLOTS.items():
        lines += _plot(report, name, title, plot_width, 4, unicode)
    lines += ["", *_incident_list(report.incidents, width)]
    return "\n".join(lines)


def _header(summary: dict[str, Any]) -> list[str]:
    reason = f" ({one_line(summary['reason'], 200)})" if summary["reason"] else ""
    progress = [f"step {summary['step']} of {summary['steps']}"]
    if summary["step"]:
        progress.append(primary_metric_text(summary, summary["headline"]))
    progress += [*secondary_metric_phrases(summary), *validation_phrases(summary)]
    if summary["tokens_per_second"]:
        progress.append(f"{amount(summary['tokens_per_second'])} tokens/s")
    return [f"{one_line(summary['name'])}: {summary['state']}{reason}", ", ".join(progress)]


def _time_table(summary: dict[str, Any], width: int, unicode: bool) -> list[str]:
    attempts = len(summary["attempts"])
    intended = precise_duration(summary["wall_seconds"] - summary["stopped_seconds"])
    lines = [f"Goodput {summary['goodput']:.1%} of {intended}, in {attempts} attempt{'' if attempts == 1 else 's'}"]
    for row in time_rows(summary):
        category = row.category.replace("_", " ")
        percent = "" if row.share is None else f"{row.share:.1%}"
        bar = ("█" if unicode else "#") * round(_BAR_WIDTH * row.bar_length)
        description = row.description if width >= 110 or row.share is None else ""
        line = f"  {category:<11} {precise_duration(row.seconds):>9} {percent:>6}  {bar:<{_BAR_WIDTH}}  {description}"
        lines.append(line.rstrip())
    return lines


def _incident_list(incidents: list[Incident], width: int) -> list[str]:
    lines = [f"Incidents: {len(incidents) or 'none'}"]
    if len(incidents) > _MAX_INCIDENTS:
        lines.append(f"  ({len(incidents) - _MAX_INCIDENTS} earlier ones are in --json)")
    for incident in incidents[-_MAX_INCIDENTS:]:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(incident["time"]))
        step = f", step {one_line(incident['step'])}" if incident["step"] else ""
        cost = f", cost {precise_duration(incident['lost_seconds'])}" if incident["lost_seconds"] else ""
        lines.append(f"  {when}  attempt {incident['attempt']}{step}{cost}")
        lines += textwrap.wrap(incident["text"], width, initial_indent="    ", subsequent_indent="    ")
    return lines


def _plot(report: Report, name: str, title: str, width: int, height: int, unicode: bool) -> list[str]:
    """Returns the lines of a metric's plot of `width` by `height` characters, or none if it has under two points."""
    curve = report.curve(name, 2 * width)
    if curve is None or len(curve.steps) < 2:
        return []
    from_zero = name in _PLOTTED_FROM_ZERO
    bottom = 0.0 if from_zero else curve.low.min()
    top = curve.high.max()
    labels = {row: amount(y) if from_zero else f"{y:.4g}" for row, y in ((0, top), (height - 1, bottom))}
    axis = "│" if unicode else "|"
    lines = ["", title]
    for row, cells in enumerate(_rasterize(curve, bottom, top, width, height).tolist()):
        drawing = "".join(_character(cell, unicode) for cell in cells)
        lines.append(f"{labels.get(row, ''):>{_AXIS_WIDTH}} {axis}{drawing}".rstrip())
    first_step = f"step {curve.steps[0]}"
    return [*lines, f"{'':>{_AXIS_WIDTH + 2}}{first_step}{curve.steps[-1]:>{width - len(first_step)}}"]


def _rasterize(curve: Curve, bottom: float, top: float, width: int, height: int) -> np.ndarray:
    """Returns the Braille bits [height, width] that draw a curve between the values `bottom` and `top`."""
    low = curve.low
    high = curve.high
    if len(curve.steps) < 2 * width:
        column_steps = np.linspace(curve.steps[0], curve.steps[-1], 2 * width)
        low = np.interp(column_steps, curve.steps, low)
        high = np.interp(column_steps, curve.steps, high)
    # For each column of dots, its upper and its lower row of dots. Row 0 is at the top.
    value_range = (top - bottom) or 1
    upper = np.rint((top - high) / value_range * (4 * height - 1))
    lower = np.rint((top - low) / value_range * (4 * height - 1))
    # Each column is stretched to touch the one before it, so that the line has no gaps.
    stretched_upper = np.minimum(upper, np.concatenate([upper[:1], lower[:-1]]))
    stretched_lower = np.maximum(lower, np.concatenate([lower[:1], upper[:-1]]))
    rows = np.arange(4 * height)[:, None]
    dots = (rows >= stretched_upper) & (rows <= stretched_lower)  # [4 * height, 2 * width]
    # Cut the dots into cells of 4 rows by 2 columns, and add up the bits of each cell's dots.
    return np.einsum("hrwc,rc->hw", dots.reshape(height, 4, width, 2), _BRAILLE_BITS)


def _character(bits: int, unicode: bool) -> str:
    if bits == 0:
        return " "
    return chr(_BRAILLE_BLANK + bits) if unicode else "*"
