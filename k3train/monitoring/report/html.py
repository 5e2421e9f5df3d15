"""Renders the report and sample rollouts as HTML, from the Jinja templates in ``templates/``.

Each page is one file that runs no script and fetches nothing. Much of its text comes from logs, data or the model, so
every value is escaped.
"""

from __future__ import annotations

import base64
import functools
import time
from typing import Any

import jinja2
from markupsafe import Markup

from k3train.monitoring.budget.text import UNKNOWN_NOTE, figure, has_unknowns, source_rows
from k3train.monitoring.format import amount, layout_text, number, one_line, precise_duration
from k3train.monitoring.primary_metric import reward_text
from k3train.monitoring.report import plots
from k3train.monitoring.report.evaluations import benchmark_rows, reward_rows, validation_rows
from k3train.monitoring.report.incidents import incident_label
from k3train.monitoring.report.report import Report, budget_sentence, parent_sentence, time_rows
from k3train.monitoring.report.rollouts import sample_summary, transcript_turns
from k3train.rundir.samples import Samples, nearest_samples

_MAX_TABLE_ROWS = 200
_LONGEST_VALUE = 1000


def as_html(report: Report) -> str:
    """Returns the report as an HTML page."""
    summary = report.summary()
    is_rl = report.primary_metric == "reward"
    sources = source_rows(summary["sources"])
    return _render(
        "report.html.jinja",
        summary=summary,
        is_rl=is_rl,
        model=report.config.model.preset,
        layout=layout_text(report.config),
        tiles=_tiles(summary, is_rl=is_rl),
        time_rows=time_rows(summary),
        parent=parent_sentence(summary),
        budget=budget_sentence(summary),
        sources=sources,
        sources_note=UNKNOWN_NOTE if has_unknowns(sources) else None,
        colors=plots.CATEGORY_COLORS,
        samples=nearest_samples(report.history.run, summary["step"]) if is_rl else None,
        curves=_data_url(plots.curves, report),
        timeline=_data_url(functools.partial(plots.timeline, legend=False), report),
        rewards=reward_rows(summary),
        reward_curves=_data_url(plots.reward_details, report),
        validation=validation_rows(summary["validation"]),
        validation_curves=_data_url(plots.validation, report),
        benchmarks=benchmark_rows(summary["benchmarks"]),
        benchmark_curves=_data_url(plots.benchmarks, report),
        expert_load=_data_url(plots.expert_load, report),
        attn_res=_data_url(plots.attn_res, report),
        max_rows=_MAX_TABLE_ROWS,
    )


def rollouts_as_html(samples: Samples, run_name: str) -> str:
    """Returns one step's sample rollouts as an HTML page."""
    return _render("rollouts.html.jinja", samples=samples, run_name=run_name)


def _tiles(summary: dict[str, Any], *, is_rl: bool) -> dict[str, str]:
    """Returns the key numbers at the top of the report, by their labels."""
    tiles = {}
    if is_rl and summary["step"]:
        tiles["Reward"] = reward_text(summary["reward"])
    if summary["val_reward"] is not None:
        tiles["In validation"] = reward_text(summary["val_reward"])
    tiles["Goodput"] = f"{summary['goodput']:.1%}"
    tiles["Wall clock"] = precise_duration(summary["wall_seconds"])
    tiles["Lost"] = precise_duration(sum(summary["lost_seconds"].values()))
    tiles["GPU-hours"] = figure(summary["gpu_hours"])
    if summary["cost"] is not None:
        tiles["Cost"] = figure(summary["cost"])
    tiles[f"Step, of {summary['steps']:,}"] = f"{summary['step']:,}"
    if not is_rl and summary["step"]:
        tiles["Loss"] = number(summary["loss"])
    if accepted_length := summary["val_accepted_length"] or summary["accepted_length"]:
        tiles["Accepted length"] = f"{accepted_length:.2f}"
    if summary["tokens_per_second"]:
        tiles["Tokens a second"] = amount(summary["tokens_per_second"])
    return tiles


def _data_url(plot: plots.Plot, report: Report) -> Markup | None:
    """Draws a plot, and returns it as the ``src`` of an image. Base64 has no character that needs escaping."""
    svg = plots.render(plot, report, "svg")
    return Markup(f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}") if svg else None


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("k3train.monitoring.report"),
        autoescape=True,
        finalize=_sanitize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        duration=precise_duration,
        figure=figure,
        incident_label=incident_label,
        percent="{:.1%}".format,
        sample_summary=sample_summary,
        thousands="{:,}".format,
        transcript=transcript_turns,
        utc=lambda timestamp: time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(timestamp)),
    )
    return environment


def _sanitize(value: object) -> str:
    """Prepares each value that a template prints, before it is escaped: plain text becomes one safe line."""
    if isinstance(value, Markup):
        return value
    return "" if value is None else one_line(value, _LONGEST_VALUE)
