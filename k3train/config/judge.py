"""The ``judge`` section. It is saved with the run, so it refuses a credential instead of holding one."""

from __future__ import annotations

import re
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from k3train.config.fields import Count, Line, Positive, PositiveReal, Section

_KEY_FIX = "Export the key, and give judge.key_variable the name of its variable"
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
        for name in options:
            if name in _OURS:
                raise ValueError(f"judge.options.{name} cannot be set: a verdict is one whole reply of judge.model")
            if re.fullmatch(r"(?i)api.?key|authorization|(extra_)?headers", name):
                raise ValueError(f"judge.options.{name} would be saved with the run. {_KEY_FIX}")
        return options


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if "@" in url.partition("//")[2].partition("/")[0]:
        raise ValueError(f"judge.url holds a user name or a password, which would be saved with the run. {_KEY_FIX}")
    if not usable or " " in url or not url.isprintable() or parts.fragment:
        raise ValueError("judge.url is not one http:// or https:// URL, such as http://host:8000/v1")
    if any(name != "api-version" for name, _ in parse_qsl(parts.query, keep_blank_values=True)):
        raise ValueError(f"judge.url has a query other than api-version, which may hold a credential. {_KEY_FIX}")
