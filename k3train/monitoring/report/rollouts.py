"""Sample rollouts for people to read. Models and environments wrote them, so any part may be missing or odd."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from k3train.config.secrets import redact
from k3train.monitoring.report.markup import Markup, document, table, tag, verbatim
from k3train.rundir.samples import Sample, Samples


class TranscriptTurn(NamedTuple):
    speaker: str
    text: str
    trained: bool


def facts(sample: Sample) -> str:
    forms = {
        "reward": "reward {}",
        "score": "verifier's score {}",
        "length": "{} tokens",
        "staleness": "staleness {}",
        "domain": "domain {}",
        "effort": "effort {}",
        "problem": "problem {}",
    }
    parts = [form.format(_plain(sample[key])) for key, form in forms.items() if sample.get(key) is not None]
    return ", ".join(parts + ["cut short"] * (sample.get("finish") == "length"))


def passages(sample: Sample) -> Iterator[TranscriptTurn]:
    for key in ("prompt", "messages"):
        for message in _listed(sample.get(key)):
            if not isinstance(message, dict):
                yield TranscriptTurn("prompt" if key == "prompt" else "...", _plain(message), False)
                continue
            role = _plain(message.get("role"))
            trained = key == "messages" and role == "assistant"
            if thinking := message.get("reasoning_content"):
                yield TranscriptTurn(f"{role} thinks", _plain(thinking), trained)
            calls = _listed(message.get("tool_calls"))
            if message.get("content") or not calls:
                yield TranscriptTurn(role, "".join(map(_part, _listed(message.get("content")))), trained)
            for call in calls:
                function = call.get("function", call) if isinstance(call, dict) else call
                named = isinstance(function, dict)
                text = f"{function.get('name')}({_plain(function.get('arguments'))})" if named else _plain(call)
                yield TranscriptTurn(f"{role} calls", text, trained)
            for call in _listed(message.get("invalid_tool_calls")):
                function = call.get("function") if isinstance(call, dict) else None
                text = _plain(function.get("arguments") if isinstance(function, dict) else call)
                yield TranscriptTurn(f"{role} writes a malformed call", text, trained)
    for verdict in _listed(sample.get("verdicts")):
        yield TranscriptTurn("judge", _verdict(verdict, sample.get("entry")), False)


def _verdict(verdict: Any, entry: int | None) -> str:
    """The sample's own scores come first."""
    try:
        own, other = ("b", "a") if verdict["b"] == entry else ("a", "b")
        totals = dict(zip("ab", verdict["totals"], strict=True))
        winner = verdict["winner"]
        result = "ties with" if winner is None else "beats" if winner == verdict[own] else "loses to"
        rows = [row for row in verdict["rubric"] if isinstance(row, dict)]
        head = f"answer {verdict[own]} {result} answer {verdict[other]}, {totals[own]:.3g} to {totals[other]:.3g}"
        return "\n".join(
            [head, *(f"  {r[own]:g} to {r[other]:g}, weight {r['weight']:g}: {r['criterion']}" for r in rows)]
        )
    except (KeyError, TypeError, ValueError):
        return _plain(verdict)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _part(part: Any) -> str:
    return _plain(part.get("text", f"[{part.get('type')}]") if isinstance(part, dict) else part)


def _plain(value: Any) -> str:
    """Nothing in it moves a cursor or turns the script, and no URL in it has a password."""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return "".join(letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1] for letter in text)


def section(samples: Samples, *, opened: bool) -> Markup:
    def shown(sample: Sample) -> Markup:
        rows = [
            [
                tag("span", p.speaker, class_="faint"),
                tag("pre", verbatim(p.text), class_="trained" if p.trained else ""),
            ]
            for p in passages(sample)
        ]
        return tag("details", tag("summary", facts(sample)), table((), rows, "turns"), **{"open": ""} if opened else {})

    title = tag("h2", f"Sample rollouts of step {samples.step:,}")
    return tag("section", title, tag("p", "What is shaded is the model's own."), *map(shown, samples.samples))


def as_html(samples: Samples, name: str) -> str:
    return document(f"{name}: rollouts of step {samples.step}", section(samples, opened=True))
