"""Posts a message to a webhook, in Slack's format. The URL is a secret, so no error from here contains it."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import Any

import requests

from k3train.monitoring.format import one_line

_TIMEOUT_SECONDS = 10
_MAX_RETRY_AFTER_SECONDS = 600
_LONGEST_LINE = 900


class Undelivered(Exception):
    """The webhook did not take a message. `retry_after` is the seconds that the server asked to wait, or 0."""

    def __init__(self, reason: str, *, is_transient: bool = True, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.is_transient = is_transient
        self.retry_after = retry_after


def _payload(lines: Sequence[str]) -> dict[str, Any]:
    """Returns the JSON body of a message that can neither format text nor mention anyone.

    Escaping breaks Slack's <!channel>, and a zero-width space breaks the @channel of similar services.
    """
    text = "\n".join(escape(one_line(line, _LONGEST_LINE), quote=False).replace("@", "@\u200b") for line in lines)
    return {"text": text, "mrkdwn": False, "link_names": False, "unfurl_links": False, "unfurl_media": False}


def post(url: str, lines: Sequence[str]) -> None:
    """Posts the lines as one message, or raises `Undelivered`."""
    body = _payload(lines)
    try:
        # Following a redirect would turn the POST into a GET, which succeeds and delivers nothing.
        with requests.post(url, json=body, timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True) as response:
            status = response.status_code
            header = response.headers.get("Retry-After", "")
    except Exception as error:  # The errors of requests and urllib3 quote the URL.
        raise Undelivered(f"the webhook cannot be reached from this node ({type(error).__name__})") from None
    if not 200 <= status < 300:
        is_transient = status >= 500 or status in (408, 429)  # Request Timeout, Too Many Requests.
        retry_after = min(float(header), _MAX_RETRY_AFTER_SECONDS) if header.isdecimal() else 0.0
        reason = f"the webhook answered with status {status}" + ("" if is_transient else ". Check alerts.webhook")
        raise Undelivered(reason, is_transient=is_transient, retry_after=retry_after)
