"""Turns the result of ``k3 report`` into text."""

from __future__ import annotations

import textwrap
import time
from typing import Any

from k3train.cli.render.braille import MARGIN, plot_lines, step_axis
from k3train.cli.render.table import table
from k3train.monitoring.budget.text import UNKNOWN_NOTE, figure, has_unknowns, source_rows
from k3train.monitoring.format import amount, number, one_line, precise_duration, primary_metric_text
from k3train.monitoring.primary_metric import secondary_metric_phrases, validation_phrases
from k3train.monitoring.report.evaluations import benchmark_rows, reward_rows, validation_rows
from k3train.monitoring.report.incidents import Incident
from k3train.monitoring.report.report import Report, budget_sentence, parent_sentence, time_rows

_BAR_WIDTH = 10
_MAX_INCIDENTS = 20
_SECONDARY_PLOTS = {
    "length": "Tokens an answer",
    "teacher_gap": "Gap to the teacher",
    "accepted_length": "Accepted length",
    "tokens_per_second": "Tokens a second",
}
_PLOTTED_FROM_ZERO = ("length", "tokens_per_second")


def as_text(report: Report, width: int, *, unicode: bool) -> str:
    """Returns the report for a terminal of `width` columns. Without `unicode`, it draws with ASCII only."""
    summary = report.summary()
    width = min(max(width, 60), 120)
    plot_width = width - MARGIN
    lines = [*_header(summary), *textwrap.wrap(parent_sentence(summary) or "", width, break_on_hyphens=False)]
    lines += ["", *_time_table(summary, width, unicode), *_source_table(summary)]
    lines += _titled_table("The reward in detail", reward_rows(summary))
    lines += _titled_table("Validation", validation_rows(summary["validation"]))
    lines += _titled_table("Benchmarks", benchmark_rows(summary["benchmarks"]))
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
    if summary["val_loss"] is not None:
        progress.append(f"validation loss {number(summary['val_loss'])}")
    if summary["tokens_per_second"]:
        progress.append(f"{amount(summary['tokens_per_second'])} tokens/s")
    return [f"{one_line(summary['name'])}: {summary['state']}{reason}", ", ".join(progress)]


def _time_table(summary: dict[str, Any], width: int, unicode: bool) -> list[str]:
    attempts = len(summary["attempts"])
    intended = precise_duration(summary["wall_seconds"] - summary["stopped_seconds"])
    lines = [f"Goodput {summary['goodput']:.1%} of {intended}, in {attempts} attempt{'' if attempts == 1 else 's'}"]
    rows = [["", "time", "share", "GPU-hours", "cost" if summary["price"] else "", "", ""]]
    for row in time_rows(summary):
        rows.append(
            [
                row.category.replace("_", " "),
                precise_duration(row.seconds),
                "" if row.share is None else f"{row.share:.1%}",
                *("" if value is None else figure(value) for value in (row.gpu_hours, row.cost)),
                ("█" if unicode else "#") * round(_BAR_WIDTH * row.bar_length),
                row.description,
            ]
        )
    wide = table(rows, right=range(1, 5), indent="  ")
    narrow = table([row[:-1] for row in rows], right=range(1, 5), indent="  ")
    return [*lines, budget_sentence(summary), *(wide if max(map(len, wide)) <= width else narrow)]


def _source_table(summary: dict[str, Any]) -> list[str]:
    if not summary["sources"]:
        return []
    rows = source_rows(summary["sources"])
    notes = [f"  {UNKNOWN_NOTE}"] if has_unknowns(rows) else []
    return [*_titled_table("Data", rows), *notes]


def _titled_table(title: str, rows: list[list[str]]) -> list[str]:
    return ["", title, *table(rows, right=range(1, len(rows[0])), indent="  ")] if rows else []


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
    lines = plot_lines(
        curve.steps.tolist(),
        curve.low.tolist(),
        curve.high.tolist(),
        bottom=0.0 if from_zero else float(curve.low.min()),
        label=amount if from_zero else "{:.4g}".format,
        width=width,
        height=height,
        unicode=unicode,
    )
    return ["", title, *lines, step_axis(int(curve.steps[0]), int(curve.steps[-1]), width)]
