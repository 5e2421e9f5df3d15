"""Posts a message in Slack's format. Nothing that it raises or prints has the URL."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import Any

import requests

from k3train.monitoring.report.incidents import one_line

_TIMEOUT_SECONDS = 10


class Undelivered(Exception):
    def __init__(self, reason: str, *, passing: bool = True, pause: float = 0.0) -> None:
        super().__init__(reason)
        self.passing = passing
        self.pause = pause


def payload(lines: Sequence[str]) -> dict[str, Any]:
    """Slack mentions by <!channel>, and its imitators by @channel. A space of no width breaks the second."""
    text = "\n".join(escape(one_line(line, 900), quote=False).replace("@", "@\u200b") for line in lines)
    return {"text": text, "mrkdwn": False, "link_names": False, "unfurl_links": False, "unfurl_media": False}


def post(url: str, lines: Sequence[str]) -> None:
    try:
        # Following a redirect would turn it into a GET, which succeeds and says nothing.
        with requests.post(url, json=payload(lines), timeout=_TIMEOUT_SECONDS, allow_redirects=False, stream=True) as r:
            status = r.status_code
            after = r.headers.get("Retry-After", "")
    except Exception as error:  # Those of requests and of urllib3 quote the URL.
        raise Undelivered(f"the webhook cannot be reached from this node ({type(error).__name__})") from None
    if not 200 <= status < 300:
        passing = status >= 500 or status in (408, 429)
        pause = min(float(after), 600) if after.isdecimal() else 0.0
        fix = "" if passing else ". Check alerts.webhook"
        raise Undelivered(f"the webhook answered with status {status}{fix}", passing=passing, pause=pause)
