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
_OURS = ("model", "messages", "stream", "n")


class JudgeConfig(Section):
    url: Line | None = None
    model: Line | None = None
    key_variable: Line = "OPENAI_API_KEY"
    instructions: str | None = None
    options: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    matches: Annotated[Positive, Field(ge=2)] = 8
    length_limit: PositiveReal | None = None
    timeout_seconds: PositiveReal = 120.0
    retries: Count = 2
    concurrency: Positive = 8
    probe: bool = True

    @model_validator(mode="before")
    @classmethod
    def _no_credentials(cls, value: Any) -> Any:
        """Here and not on the fields, whose errors would quote them."""
        if isinstance(value, str):
            raise ValueError("judge.url is the key for the judge's endpoint")
        if isinstance(value, dict):
            if isinstance(url := value.get("url"), str):
                _check_url(url)
            if isinstance(name := value.get("key_variable"), str) and not re.fullmatch(r"[A-Z_][A-Z\d_]*", name):
                raise ValueError(f"judge.key_variable is not the name of a variable, in capitals. {_KEY_FIX}")
        return value

    @field_validator("options")
    @classmethod
    def _not_ours(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name, value in options.items():
            if name in _OURS:
                raise ValueError(f"judge.options.{name} cannot be set: a verdict is one whole reply of judge.model")
            if re.fullmatch(r"(?i)api.?key|authorization|(extra_)?headers", name) and not is_deferred(str(value)):
                raise ValueError(f"judge.options.{name} would be saved with the run. {_KEY_FIX}")
        return options

    def resolved(self) -> Self:
        """The section as the judge is asked with it, which is never saved."""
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
