"""The report as text."""

from __future__ import annotations

import textwrap
import time

import numpy as np

from k3train.monitoring.format import amount, headline_words
from k3train.monitoring.primary_metric import beside_headline, of_validation
from k3train.monitoring.report.incidents import one_line
from k3train.monitoring.report.report import Report, span, time_rows

_BAR = 20
_MARGIN = 9
_INCIDENTS = 20
_PLOTS = {
    "length": "Tokens an answer",
    "teacher_gap": "Gap to the teacher",
    "accepted_length": "Accepted length",
    "tokens_per_second": "Tokens a second",
}
_FROM_ZERO = ("length", "tokens_per_second")
# The bit of each dot in a Braille cell, by row and column.
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


def as_text(report: Report, width: int, *, unicode: bool) -> str:
    summary = report.summary()
    width = min(max(width, 60), 120)
    state = summary["state"] + (f" ({one_line(summary['reason'], 200)})" if summary["reason"] else "")
    facts = [f"step {summary['step']} of {summary['steps']}"]
    facts += [headline_words(summary, report.headline)] if summary["step"] else []
    facts += [*beside_headline(summary), *of_validation(summary)]
    facts += [f"{amount(summary['tokens_per_second'])} tokens/s"] if summary["tokens_per_second"] else []
    attempts = len(summary["attempts"])
    lines = [f"{one_line(summary['name'])}: {state}", ", ".join(facts), ""]
    lines.append(
        f"Goodput {summary['goodput']:.1%} of {span(summary['wall_seconds'] - summary['stopped_seconds'])}, "
        f"in {attempts} attempt{'' if attempts == 1 else 's'}"
    )
    for use, seconds, share, words in time_rows(summary):
        bar = ("█" if unicode else "#") * round(_BAR * min(share or 0, 1))
        percent = "" if share is None else f"{share:.1%}"
        row = f"  {use.replace('_', ' '):<11} {span(seconds):>9} {percent:>6}  {bar:<{_BAR}}  "
        lines.append((row + words if width >= 110 or share is None else row).rstrip())
    for name, title in ({report.headline: report.headline.capitalize()} | _PLOTS).items():
        lines += _plot(report, name, title, width - _MARGIN - 2, 8 if name == report.headline else 4, unicode)
    lines += ["", f"Incidents: {len(report.incidents) or 'none'}"]
    if (earlier := len(report.incidents) - _INCIDENTS) > 0:
        lines.append(f"  ({earlier} earlier ones are in --json)")
    for incident in report.incidents[-_INCIDENTS:]:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(incident["time"]))
        step = f", step {one_line(incident['step'])}" if incident["step"] else ""
        cost = f", cost {span(incident['lost_seconds'])}" if incident["lost_seconds"] else ""
        lines.append(f"  {when}  attempt {incident['attempt']}{step}{cost}")
        lines += textwrap.wrap(incident["text"], width, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines)


def _plot(report: Report, name: str, title: str, width: int, height: int, unicode: bool) -> list[str]:
    curve = report.curve(name, 2 * width)
    if curve is None or len(curve.steps) < 2:
        return []
    bottom = 0.0 if name in _FROM_ZERO else curve.low.min()
    top = curve.high.max()
    places = np.linspace(curve.steps[0], curve.steps[-1], 2 * width)
    sparse = len(curve.steps) < len(places)
    low, high = (np.interp(places, curve.steps, v) if sparse else v for v in (curve.low, curve.high))
    first, last = (np.rint((top - v) / ((top - bottom) or 1) * (4 * height - 1)) for v in (high, low))
    # Each column reaches its neighbour, so that the line has no gaps.
    first[1:], last[1:] = np.minimum(first[1:], last[:-1]), np.maximum(last[1:], first[:-1])
    rows = np.arange(4 * height)[:, None]
    cells = np.einsum("hrwc,rc->hw", ((rows >= first) & (rows <= last)).reshape(height, 4, width, 2), _DOTS)
    marks = {0: top, height - 1: bottom}
    lines = ["", title]
    for index, row in enumerate(cells.tolist()):
        mark = "" if index not in marks else amount(marks[index]) if name in _FROM_ZERO else f"{marks[index]:.4g}"
        drawn = "".join(" " if not cell else chr(0x2800 + cell) if unicode else "*" for cell in row)
        lines.append(f"{mark:>{_MARGIN}} {'│' if unicode else '|'}{drawn}".rstrip())
    left = f"step {curve.steps[0]}"
    return [*lines, f"{'':>{_MARGIN + 2}}{left}{curve.steps[-1]:>{width - len(left)}}"]
