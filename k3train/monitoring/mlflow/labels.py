"""Sends ``mlflow.tags`` and ``mlflow.notes`` to an MLflow run, and keeps what people have added on its page."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field

from k3train.config.tracking import MlflowConfig
from k3train.monitoring.format import one_line
from k3train.monitoring.mlflow.run import MlflowRun
from k3train.storage.records import as_record

NOTE_TAG = "mlflow.note.content"  # The page shows it as the run's description.
_SENT_TAG = "k3.from_config"


@dataclass(frozen=True)
class _Sent:
    """Which tags, and which part of the description, came from the config. It is stored as JSON in a tag."""

    tags: list[str] = field(default_factory=list)
    notes_length: int = 0
    notes_digest: str = ""


def send_labels(mlflow_run: MlflowRun, config: MlflowConfig) -> None:
    """Sets the config's tags and notes, and removes those that an earlier config had and this one has not."""
    earlier = as_record(json.loads(mlflow_run.tags.get(_SENT_TAG, "{}")), _Sent, _SENT_TAG)
    notes = config.notes or ""
    sent = _Sent(sorted(config.tags), len(notes), _digest(notes))
    for name in set(earlier.tags) - set(sent.tags):
        mlflow_run.delete_tag(name)
    tags = dict(config.tags)
    if sent.notes_digest != earlier.notes_digest:  # Otherwise an edit on the page stands.
        rest = mlflow_run.tags.get(NOTE_TAG, "")
        if _digest(rest[: earlier.notes_length]) == earlier.notes_digest:
            rest = rest[earlier.notes_length :]
        tags[NOTE_TAG] = _paragraphs(notes, rest)
    if sent != earlier:
        tags[_SENT_TAG] = json.dumps(asdict(sent))
    mlflow_run.set_tags(tags)


def with_note(mlflow_run: MlflowRun, text: str) -> dict[str, str]:
    """Returns the tag that adds a paragraph to the run's description, unless that has it already."""
    description = mlflow_run.tags.get(NOTE_TAG, "")
    return {} if text in description else {NOTE_TAG: _paragraphs(description, text)}


def markdown_text(text: str) -> str:
    """Returns text as one line of Markdown that shows it as it is."""
    return re.sub(r"([\\`*_~\[\]<>&])", r"\\\1", one_line(text))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text.strip() for text in texts if text.strip())


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12] if text else ""
