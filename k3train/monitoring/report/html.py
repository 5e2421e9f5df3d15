"""The report as one HTML file."""

from __future__ import annotations

import base64
import functools
import time
from typing import Any

from k3train.monitoring.format import amount, number
from k3train.monitoring.mlflow.tags import layout
from k3train.monitoring.primary_metric import reward_words
from k3train.monitoring.report import plots, rollouts
from k3train.monitoring.report.incidents import label
from k3train.monitoring.report.markup import Markup, document, table, tag
from k3train.monitoring.report.report import Report, span, time_rows
from k3train.rundir.samples import nearest_samples

_MOST_ROWS = 200


def _picture(picture: Any, report: Report, words: str) -> Markup | None:
    drawn = plots.draw(picture, report, "svg")
    return tag("img", alt=words, src=f"data:image/svg+xml;base64,{base64.b64encode(drawn).decode()}") if drawn else None


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment))


def as_html(report: Report) -> str:
    summary = report.summary()
    drawn = _picture(plots.curves, report, f"{report.headline.capitalize()} and other curves by step")
    curves = tag("section", drawn) if drawn else None
    learning = report.headline == "reward"
    samples = nearest_samples(report.history.run, summary["step"]) if learning else None
    maps = [
        _picture(plots.expert_load, report, "Expert load by layer"),
        _picture(plots.attn_res, report, "AttnRes weights by depth"),
    ]
    state = tag("span", summary["state"], class_=f"state {summary['state']}")
    model = report.config.model.preset
    period = f"{_when(summary['began'])} to {_when(summary['ended'])} UTC"
    parts = (
        tag("h1", summary["name"], Markup(" "), state),
        tag("p", " · ".join(filter(None, [model and f"model {model}", layout(report.config), period]))),
        tag("p", summary["reason"]) if summary["reason"] else None,
        _tiles(summary),
        curves if learning else None,
        rollouts.section(samples, opened=False) if samples else None,
        _times(report, summary),
        _incidents(report),
        None if learning else curves,
        tag("section", *maps, class_="maps") if any(maps) else None,
        _attempts(summary["attempts"]),
    )
    return document(f"{summary['name']}: k3 report", *parts)


def _tiles(summary: dict[str, Any]) -> Markup:
    learning = summary["headline"] == "reward"
    accepted = summary["val_accepted_length"] or summary["accepted_length"]
    tiles = {
        "Reward": reward_words(summary["reward"]) if learning and summary["step"] else None,
        "In validation": None if summary["val_reward"] is None else reward_words(summary["val_reward"]),
        "Goodput": f"{summary['goodput']:.1%}",
        "Wall clock": span(summary["wall_seconds"]),
        "Lost": span(sum(summary["lost_seconds"].values())),
        f"Step, of {summary['steps']:,}": f"{summary['step']:,}",
        "Loss": number(summary["loss"]) if summary["step"] and not learning else None,
        "Accepted length": accepted and f"{accepted:.2f}",
        "Tokens a second": summary["tokens_per_second"] and amount(summary["tokens_per_second"]),
    }
    shown = (tag("div", tag("span", name, class_="faint"), tag("b", value)) for name, value in tiles.items() if value)
    return tag("div", *shown, class_="tiles")


def _times(report: Report, summary: dict[str, Any]) -> Markup:
    rows = []
    for use, seconds, share, words in time_rows(summary):
        colour = f"background: {plots.COLOURS.get(use, 'black')}"
        name = tag("span", tag("i", class_="key", style=colour), use.replace("_", " "))
        bar = share and tag("i", style=f"{colour}; width: {min(max(share, 0), 1):.1%}")
        percent = None if share is None else f"{share:.1%}"
        rows.append([name, span(seconds), percent, bar or None, tag("span", words, class_="faint")])
    timeline = _picture(functools.partial(plots.timeline, legend=False), report, "The run's timeline")
    return tag("section", tag("h2", "Where the time went"), timeline, table((), rows, "times"))


def _incidents(report: Report) -> Markup:
    rows = [
        [
            count,
            _when(i["time"]),
            i["step"],
            label(i),
            span(i["lost_seconds"]) if i["lost_seconds"] else None,
            i["text"],
        ]
        for count, i in list(enumerate(report.incidents, 1))[-_MOST_ROWS:]
    ]
    listed = table(["", "Time, UTC", "Step", "Kind", "Cost", "What happened"], rows) if rows else tag("p", "None.")
    return tag("section", tag("h2", "Incidents"), _left_out(len(report.incidents)), listed)


def _attempts(attempts: list[dict[str, Any]]) -> Markup | None:
    rows = [
        [
            *(a["attempt"], _when(a["began"]), span(a["ended"] - a["began"])),
            *(a["steps"] and "{:,} to {:,}".format(*a["steps"]), a["job"], a["end"]),
        ]
        for a in attempts[-_MOST_ROWS:]
    ]
    listed = table(["", "Began, UTC", "Lasted", "Steps", "Slurm job", "End"], rows)
    return tag("section", tag("h2", "Attempts"), _left_out(len(attempts)), listed) if rows else None


def _left_out(count: int) -> Markup | None:
    return tag("p", f"The last {_MOST_ROWS} of {count}. k3 report --json has all.") if count > _MOST_ROWS else None
