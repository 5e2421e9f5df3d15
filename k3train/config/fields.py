"""The field types of the schema. Values arrive as the text that was typed, and the field's type converts them."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from k3train.storage import locate

BUILTIN_PREFIX = "builtin:"
# The powers of ten for which the letters after a number of tokens stand.
_EXPONENTS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_TOKENS = re.compile(r"((?:\d+(?:_\d+)*|\d{1,3}(?:,\d{3})+)(?:\.\d*)?(?:e\+?\d{1,2})?) ?([kmbgt]?)")


class Section(BaseModel):
    """The base of every config section: read-only, and with no unknown keys and no infinite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _whole(value: Any) -> Any:
    """Lets a whole number be written as 1e5."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value):
        return Decimal(value)
    return value


def parse_tokens(value: Any) -> Any:
    """Lets a number of tokens be written as 15T, 300B, 1.5e9 or 1_000_000."""
    if not isinstance(value, str):
        return value
    match = _TOKENS.fullmatch(value.lower())
    number = Decimal(match[1].replace(",", "")).scaleb(_EXPONENTS[match[2]]) if match else None
    if number is None or number != int(number):
        raise ValueError("should be a whole number of tokens, such as 15T, 300B, 20M, 1.5e9 or 1_000_000")
    return int(number)


def listed(value: Any) -> Any:
    """Lets a list of one item be written without brackets, and an empty one as nothing."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _one_line(value: str) -> str:
    if not value.strip() or not value.isprintable():
        raise ValueError("must be one line of printable text")
    return value


def _absolute(value: str) -> str:
    """Makes a local path absolute. An S3 URL and the name of built-in data are accepted too."""
    if value.startswith(BUILTIN_PREFIX):
        return value
    if ("://" in value or value.startswith("s3:")) and not value.startswith("s3://"):
        raise ValueError("must be a local path or an s3:// URL")
    return str(locate(value))


def _local(value: str) -> str:
    """Makes a local path absolute, and refuses any URL."""
    if "://" in value:
        raise ValueError("must be on a file system that all nodes share, not a URL")
    return str(locate(value))


Count = Annotated[int, BeforeValidator(_whole), Field(ge=0, lt=2**63)]
Positive = Annotated[int, BeforeValidator(_whole), Field(gt=0, lt=2**63)]
TokenCount = Annotated[int, BeforeValidator(parse_tokens), Field(ge=0, lt=2**63)]
Tokens = Annotated[int, BeforeValidator(parse_tokens), Field(gt=0, lt=2**63)]
PositiveReal = Annotated[float, Field(gt=0)]
Real = Annotated[float, Field(ge=0)]  # Not negative.
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Line = Annotated[str, AfterValidator(_one_line)]
AnyPath = Annotated[Line, AfterValidator(_absolute)]
LocalPath = Annotated[Line, AfterValidator(_local)]
