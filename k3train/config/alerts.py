"""The ``alerts`` section. A webhook's URL is a secret, so a config only names a file or a variable that has it."""

from __future__ import annotations

import hashlib
import os
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, model_validator

from k3train.config.deferred import is_deferred, resolved
from k3train.config.fields import Line, PositiveReal, Section, listed
from k3train.config.private_file import user_folder
from k3train.errors import InputError
from k3train.storage import locate
from k3train.text import decode_text

WEBHOOK_VARIABLE = "K3_WEBHOOK"
Topic = Literal["failure", "stall", "spike", "finish"]
_NOT_A_URL = "is not one http:// or https:// URL"


class AlertsConfig(Section):
    """Which events are sent to a chat webhook, and when."""

    webhook: Line | None = None
    """A URL that takes Slack's format, or the path of a file that holds one. By default, `K3_WEBHOOK`. The URL is
    [never saved](#secrets) where others can read it.
    """
    topics: Annotated[tuple[Topic, ...], BeforeValidator(listed)] = ("failure", "stall", "spike", "finish")
    """What to send."""
    stall_minutes: PositiveReal = 15.0
    """How long without a step counts as a stall."""
    storage_minutes: PositiveReal = 2.0
    """How long a tier of checkpoints may fail before an alert."""

    @model_validator(mode="before")
    @classmethod
    def _store_literal_url(cls, value: Any) -> Any:
        """Stores a literal URL in a private file, and keeps that file's path in its place.

        This validates the section and not the field, because a field's error would quote the URL.
        """
        if isinstance(value, str):
            raise ValueError("alerts.webhook is the key for a webhook")
        given = value.get("webhook") if isinstance(value, dict) else None
        if not isinstance(given, str) or not given.strip() or is_deferred(given):
            return value
        if _is_url(given.strip()):
            return value | {"webhook": _store_privately(given.strip())}
        if ":/" in given or given.startswith(("hooks.slack.com", "http:", "https:")) or not given.isprintable():
            raise ValueError(f"alerts.webhook {_NOT_A_URL}, nor the path of a file that holds one")
        return value | {"webhook": str(locate(given))}

    @property
    def wanted(self) -> bool:
        """Whether there is a topic to send and a webhook to send it to."""
        return bool(self.topics and (self.webhook or os.environ.get(WEBHOOK_VARIABLE)))

    def url(self) -> str:
        """Returns the URL from ``alerts.webhook``, or else from the environment. An error never quotes it."""
        url = os.environ.get(WEBHOOK_VARIABLE, "").strip()
        source = WEBHOOK_VARIABLE
        try:
            if given := resolved("alerts.webhook", self.webhook):
                url = given.strip() if "://" in given else _read_url(given)
                source = "what alerts.webhook names" if given != self.webhook else f"the file alerts.webhook={given}"
        except InputError:
            if not url:
                raise
        if not _is_url(url):
            raise InputError(f"{source} {_NOT_A_URL}")
        return url


def _read_url(file: str) -> str:
    try:
        data = Path(file).expanduser().read_bytes()
    except OSError as error:
        raise InputError(
            f"the file of alerts.webhook cannot be read here ({error.strerror}). Give alerts.webhook the "
            f"URL, or a file with it that the nodes see, or export {WEBHOOK_VARIABLE}"
        ) from None
    return decode_text(data, "replace").strip()


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        plain = text.isprintable() and " " not in text
        # Reading `port` raises ValueError if it is not a valid number.
        return plain and parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _store_privately(url: str) -> str:
    """Writes the URL to a file that only this user can read, and returns its path.

    The file is in the user's own folder, where a resume and a requeued job find it, and no reader of the run does.
    """
    folder = user_folder() / "webhooks"
    file = folder / hashlib.sha256(url.encode()).hexdigest()[:16]
    temporary = folder / f".{uuid.uuid4().hex}"
    try:
        if not file.is_file():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as stream:
                stream.write(url + "\n")
            temporary.replace(file)
    except OSError as error:
        raise ValueError(
            f"alerts.webhook cannot be kept in {folder} ({error.strerror}). Put the URL in a file and give its path, "
            f"or export {WEBHOOK_VARIABLE}"
        ) from None
    return str(file)
