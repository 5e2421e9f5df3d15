"""Turns a sample rollout into a transcript that people can read.

Models and environments wrote the samples, so any part of one may be missing or of an unexpected type.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from k3train.config.secrets import redact
from k3train.monitoring.format import escape_unprintable
from k3train.rundir.samples import Sample

_SUMMARY_FORMATS = {
    "reward": "reward {}",
    "score": "verifier's score {}",
    "length": "{} tokens",
    "staleness": "staleness {}",
    "domain": "domain {}",
    "effort": "effort {}",
    "problem": "problem {}",
}
_BREAKDOWNS = {"reward": "terms", "score": "parts"}


class TranscriptTurn(NamedTuple):
    """One part of a rollout, as it is shown to a reader."""

    speaker: str  # A role, or a phrase such as "assistant thinks".
    text: str
    trained: bool  # Whether the model generated it, so that it counts in the loss.


def sample_summary(sample: Sample) -> str:
    """Returns a one-line summary of a sample: its reward, length, domain and so on."""
    known = [key for key in _SUMMARY_FORMATS if sample.get(key) is not None]
    parts = [_SUMMARY_FORMATS[key].format(_safe_text(sample[key])) + _breakdown(sample, key) for key in known]
    if sample.get("finish") == "length":
        parts.append("cut short")
    if sample.get("fault"):
        parts.append(f"failed: {_safe_text(sample['fault'])}")
    return ", ".join(parts)


def _breakdown(sample: Sample, key: str) -> str:
    """Returns the terms of the reward or the named parts of the score in parentheses, if `key` has any."""
    values = sample.get(_BREAKDOWNS[key]) if key in _BREAKDOWNS else None
    if not values or not isinstance(values, dict):
        return ""
    listed = ", ".join(f"{_safe_text(name)} {_safe_text(value)}" for name, value in values.items())
    return f" ({listed})"


def transcript_turns(sample: Sample) -> Iterator[TranscriptTurn]:
    """Yields the transcript of a sample: its prompt, the conversation, and the judge's verdicts."""
    for message in _as_list(sample.get("prompt")):
        if isinstance(message, dict):
            yield from _message_turns(message, is_prompt=True)
        else:
            yield TranscriptTurn("prompt", _safe_text(message), False)
    for message in _as_list(sample.get("messages")):
        if isinstance(message, dict):
            yield from _message_turns(message, is_prompt=False)
        else:  # The note that stands for the middle of a very long conversation.
            yield TranscriptTurn("...", _safe_text(message), False)
    for verdict in _as_list(sample.get("verdicts")):
        yield TranscriptTurn("judge", _verdict_text(verdict, sample.get("entry")), False)


def _message_turns(message: dict[str, Any], *, is_prompt: bool) -> Iterator[TranscriptTurn]:
    """Yields the thinking, the content and the tool calls of a chat message in OpenAI's format."""
    role = _safe_text(message.get("role"))
    trained = role == "assistant" and not is_prompt
    if thinking := message.get("reasoning_content"):
        yield TranscriptTurn(f"{role} thinks", _safe_text(thinking), trained)
    calls = _as_list(message.get("tool_calls"))
    if message.get("content") or not calls:
        yield TranscriptTurn(role, "".join(map(_content_text, _as_list(message.get("content")))), trained)
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else call
        if isinstance(function, dict):
            text = _safe_text(f"{function.get('name')}({_safe_text(function.get('arguments'))})")
        else:
            text = _safe_text(call)
        yield TranscriptTurn(f"{role} calls", text, trained)
    for call in _as_list(message.get("invalid_tool_calls")):
        function = call.get("function") if isinstance(call, dict) else None
        text = _safe_text(function.get("arguments") if isinstance(function, dict) else call)
        yield TranscriptTurn(f"{role} writes a malformed call", text, trained)


def _verdict_text(verdict: Any, own_answer: int | None) -> str:
    """Describes the judge's verdict on a pair of answers. The scores of the answer numbered `own_answer` come first.

    A verdict has the two answers' numbers under ``a`` and ``b``, their ``totals``, the ``winner``'s number or None for
    a tie, and a ``rubric`` with both answers' scores for each criterion.
    """
    try:
        own, other = ("b", "a") if verdict["b"] == own_answer else ("a", "b")
        totals = dict(zip("ab", verdict["totals"], strict=True))
        if verdict["winner"] is None:
            result = "ties with"
        elif verdict["winner"] == verdict[own]:
            result = "beats"
        else:
            result = "loses to"
        lines = [f"answer {verdict[own]} {result} answer {verdict[other]}, {totals[own]:.3g} to {totals[other]:.3g}"]
        for row in verdict["rubric"]:
            if isinstance(row, dict):
                lines.append(f"  {row[own]:g} to {row[other]:g}, weight {row['weight']:g}: {row['criterion']}")
        return _safe_text("\n".join(lines))
    except (KeyError, TypeError, ValueError):
        return _safe_text(verdict)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _content_text(part: Any) -> str:
    """Returns the text of one part of a message's content, or a placeholder such as "[image]"."""
    return _safe_text(part.get("text", f"[{part.get('type')}]") if isinstance(part, dict) else part)


def _safe_text(value: Any) -> str:
    """Returns any JSON value as text that keeps its lines, but has no other control characters or URL credentials."""
    if isinstance(value, float):
        return f"{value:.4g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return escape_unprintable(redact(text), keep="\n\t")
