"""The paragraphs of ``k3 plan`` about the whole run: its budget, its data, and a drawing of its rate and mixture.

Every `Values` here is a part of what ``k3 plan --json`` prints.
"""

from __future__ import annotations

import bisect
import textwrap
from itertools import groupby
from typing import Any

from k3train.cli.render.braille import MARGIN, axis_line, plot_lines, step_axis
from k3train.cli.render.table import table
from k3train.monitoring.budget.text import UNKNOWN, UNKNOWN_NOTE, figure, gpu_hours_text, has_unknowns, source_rows
from k3train.monitoring.format import amount, long_duration, one_line, significant_duration

Values = dict[str, Any]
_RATE_ROWS = 5
_MAX_DRAWN_SOURCES = 12
_BARS = "▁▂▃▄▅▆▇"  # Without the full block, so that rows stay apart.
_ASCII_BARS = ".:-=+*#"


def days_text(days: float) -> str:
    return (long_duration if days > 2 else significant_duration)(86400 * days)


def budget_text(plan: Values, layout: Values, width: int) -> str:
    """Says what the run takes in a layout, and what that counts."""
    steps = plan["steps"] - plan["from_step"]
    subject = f"The {steps:,} steps after step {plan['from_step']:,}" if plan["from_step"] else f"All {steps:,} steps"
    tokens = f", of {amount(plan['tokens'])} tokens," if plan["tokens"] else ""
    others = {"GPUs of engines": plan["engines"] and plan["engines"]["gpus"], "spare GPUs": layout["spare_gpus"]}
    counted = " and ".join(f"{count:,} {name}" for name, count in others.items() if count)
    spares = f", with {counted}" if counted else ""
    faults = layout["with_faults"]
    sentences = [
        f"{subject}{tokens} take {days_text(layout['days'])} and "
        f"{gpu_hours_text(layout['gpu_hours'], layout['cost'])}{spares}. That is the steps alone.",
        f"With saves and faults it is {days_text(faults['days'])} and "
        f"{gpu_hours_text(faults['gpu_hours'], faults['cost'])}.",
        "Neither counts the queue, validation or the starts after a time limit.",
    ]
    if layout["rollouts"] and not plan["engines"]:
        sentences.append("Nor do they count sampling, which usually takes longer than all of this.")
    if plan["price"] is None:
        sentences.append("--price gives the cost.")
    if plan["next_stage"] and not plan["from_step"]:
        sentences.append(
            "This stage goes on from a finished run, whose steps are counted here as if they were its own. "
            "Give that run.dir, or --from-step."
        )
    return textwrap.fill(" ".join(sentences), width, break_on_hyphens=False)


def sources_text(plan: Values) -> str | None:
    """Returns the table of each source's tokens and epochs."""
    if not plan["sources"]:
        return "Give data.sources for the tokens and epochs of each." if plan["tokens"] else None
    rows = source_rows(plan["sources"])
    notes = [f"  {UNKNOWN_NOTE}"] if has_unknowns(rows) else []
    return "\n".join(["What those steps train on:", *table(rows, right=range(1, len(rows[0])), indent="  "), *notes])


def schedule_text(plan: Values, width: int, unicode: bool) -> str:
    """Draws the learning rate over the steps, and under it each source's share and any change of length or batch."""
    steps = [point["step"] for point in plan["schedule"]["lr"]]
    rates = [point["lr"] for point in plan["schedule"]["lr"]]
    # The rate of a branch begins at its first own step, and what is said of the data must fit the drawing.
    phases = [phase for phase in plan["schedule"]["phases"] if phase["last_step"] >= steps[0]]
    strips = _strips(phases)
    notes = [f"{name:.24} {summary}" for name, (_, summary) in strips.items()]
    columns = max(width - MARGIN - max((len(note) + 2 for note in notes), default=0), 30)
    lines = [f"The learning rate{', and under it the data' if strips else ''}:"]
    lines += plot_lines(
        steps, rates, rates, bottom=0, label="{:.3g}".format, width=columns, height=_RATE_ROWS, unicode=unicode
    )
    drawn = _phase_in_each_column(phases, steps[0], steps[-1], columns) if strips else []
    for (heights, _), note in zip(strips.values(), notes, strict=True):
        bars = "".join(_bar(heights[index], unicode) for index in drawn)
        lines.append(axis_line("", f"{bars}  {note}", unicode))
    lines.append(step_axis(steps[0], steps[-1], columns))
    if hidden := len(_source_names(phases)[_MAX_DRAWN_SOURCES:]):
        lines.append(f"{'':>{MARGIN}}--json also has the {hidden} sources with the smallest shares.")
    return "\n".join(lines)


def _strips(phases: list[Values]) -> dict[str, tuple[list[float | None], str]]:
    """Returns the rows under the rate by their names: each phase's height from 0 to 1, and the values in words."""
    strips: dict[str, tuple[list[float | None], str]] = {}
    for key, name in (("seq_len", "length:"), ("global_batch", "batch:")):
        values = [phase[key] for phase in phases]
        if len(set(values)) > 1:
            strips[name] = [value / max(values) for value in values], _changes([f"{value:,}" for value in values])
    for name in _source_names(phases)[:_MAX_DRAWN_SOURCES]:
        shares = [phase["mixture"].get(name, 0) for phase in phases]
        words = [UNKNOWN if share is None else f"{figure(100 * share)}%" for share in shares]
        strips[one_line(name)] = shares, _changes(words)
    return strips


def _source_names(phases: list[Values]) -> list[str]:
    """Returns the names of the sources, those with the largest share in any phase first."""
    names = dict.fromkeys(name for phase in phases for name in phase["mixture"])
    return sorted(names, key=lambda name: -max(phase["mixture"].get(name) or 0 for phase in phases))


def _changes(words: list[str]) -> str:
    """Lists the values that follow one another, without the middle ones of many."""
    distinct = [word for word, _ in groupby(words)]
    return " > ".join(distinct if len(distinct) <= 3 else [distinct[0], "...", distinct[-1]])


def _phase_in_each_column(phases: list[Values], first: int, last: int, columns: int) -> list[int]:
    starts = [phase["first_step"] for phase in phases]
    steps = (first + round((last - first) * column / (columns - 1)) for column in range(columns))
    return [max(bisect.bisect_right(starts, step) - 1, 0) for step in steps]


def _bar(height: float | None, unicode: bool) -> str:
    """Returns a character of that height, from 0 to 1. Only 0 is blank."""
    if not height:
        return UNKNOWN if height is None else " "
    bars = _BARS if unicode else _ASCII_BARS
    return bars[max(round(height * len(bars)), 1) - 1]
