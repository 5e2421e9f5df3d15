"""The ``judge`` section. Its URL is saved with the run, so a credential in it has to be the name of a variable."""

from __future__ import annotations

import re
from typing import Annotated, Any, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from k3train.config.deferred import VARIABLE, is_deferred, resolved
from k3train.config.fields import Count, Line, Positive, PositiveReal, Section
from k3train.config.secrets import with_escaped_password, without_credentials
from k3train.errors import InputError

_KEY_FIX = "Export the key, and give judge.key_variable the name of its variable"
_NOT_A_URL = "is not one http:// or https:// URL, such as http://host:8000/v1"
_RESERVED_OPTIONS = ("model", "messages", "stream", "n")


class JudgeConfig(Section):
    """The model that compares answers for tasks with a ``judge_weight``, and how it is called."""

    url: Line | None = None
    """An OpenAI-compatible endpoint, such as `http://host:8000/v1`. A URL with a literal password is refused."""
    model: Line | None = None
    """The model to ask there."""
    key_variable: Line = "OPENAI_API_KEY"
    """The environment variable that holds the endpoint's key, if it needs one."""
    instructions: str | None = None
    """What the rubric should value."""
    options: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    """More fields for each request, such as `{temperature: 0, max_tokens: 4096}`."""
    matches: Annotated[Positive, Field(ge=2)] = 8
    """The most comparisons that one answer takes part in."""
    length_limit: PositiveReal | None = None
    """An answer longer than this many times its problem's reference length loses outright."""
    timeout_seconds: PositiveReal = 120.0
    """The timeout of one whole reply."""
    retries: Count = 2
    """How often a request for one verdict is repeated."""
    concurrency: Positive = 8
    """A rank's requests at one time."""
    probe: bool = True
    """Tries the judge before the start, on pairs with a known better answer."""

    @model_validator(mode="before")
    @classmethod
    def _no_credentials(cls, value: Any) -> Any:
        """Refuses literal credentials. It validates the section, because a field's error would quote them."""
        if isinstance(value, str):
            raise ValueError("judge.url is the key for the judge's endpoint")
        if isinstance(value, dict):
            url = value.get("url")
            if isinstance(url, str):
                _check_url(url)
            name = value.get("key_variable")
            if isinstance(name, str) and not re.fullmatch(r"[A-Z_][A-Z\d_]*", name):
                raise ValueError(f"judge.key_variable is not the name of a variable, in capitals. {_KEY_FIX}")
        return value

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name, value in options.items():
            if name in _RESERVED_OPTIONS:
                raise ValueError(f"judge.options.{name} cannot be set: a verdict is one whole reply of judge.model")
            if re.fullmatch(r"(?i)api.?key|authorization|(extra_)?headers", name) and not is_deferred(str(value)):
                raise ValueError(f"judge.options.{name} would be saved with the run. {_KEY_FIX}")
        return options

    def resolved(self) -> Self:
        """Returns the section with its environment variables filled in. The result is never saved."""
        filled = resolved("judge", {"url": self.url, "instructions": self.instructions, "options": self.options})
        if filled["url"]:
            filled["url"] = with_escaped_password(filled["url"])
            if not _is_url(filled["url"]):
                raise InputError(f"judge.url, with its variables filled in, {_NOT_A_URL}")
        return self.model_copy(update=filled)


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return usable and " " not in url and url.isprintable() and not parts.fragment


def _check_url(url: str) -> None:
    query = parse_qsl(url.partition("?")[2], keep_blank_values=True)
    if without_credentials(url).count("@") != url.count("@"):
        raise ValueError(f"judge.url holds a user name or a password, which would be saved with the run. {_KEY_FIX}")
    if not (is_deferred(url) or _is_url(url)):
        raise ValueError(f"judge.url {_NOT_A_URL}")
    if any(name != "api-version" and not VARIABLE.fullmatch(value) for name, value in query):
        raise ValueError(f"judge.url has a query other than api-version, which may hold a credential. {_KEY_FIX}")
