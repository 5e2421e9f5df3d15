"""Keeps credentials out of the URIs that are saved, and out of messages."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from urllib.parse import quote

TRACKING_VARIABLE = "MLFLOW_TRACKING_URI"
_SECRET_WORD = r"(?:SECRET|PASSWORD|PASSWD|TOKEN|API_?KEY|ACCESS_KEY|K3_WEBHOOK)"
# Matches shell text such as HF_TOKEN=abc. An empty value, or one that begins with $ or `, is no literal.
_ASSIGNMENT = re.compile(rf"\b((?:\w+_)?{_SECRET_WORD}(?:_KEY|_ACCESS_KEY)?)=[\"']?(?![$`\"'\s]|$)", re.IGNORECASE)
# Matches NAME=scheme://user:password@, with a literal password.
_URL_ASSIGNMENT = re.compile(r"\b(\w+)=\S*://[^/\s:@]*:(?![$`])[^/\s]+@")
_VARIABLE = r"\$\{oc\.env:[\w.-]+\}"
# A user name and password that hold no secret, because the password is the name of a variable.
_BY_VARIABLE = re.compile(rf"(?:(?:[\w.@-]*|{_VARIABLE}):)?{_VARIABLE}@")
# Matches the user:password@ or user@ of a URL in running text.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:]{0,256}:\S{0,1024}|[^/\s]*)@")
# Matches a query parameter such as token=abc, unless its value only names a variable.
_QUERY_SECRET = re.compile(rf"(?<=[?&])\w*{_SECRET_WORD}\w*=(?!{_VARIABLE}(?:&|$))[^&\s]*&?", re.IGNORECASE)
# Splits a URI into its scheme, its user:password@ (perhaps empty) and the rest. People do not escape passwords, so one
# ends at the last @, unless that is in a query after a host and a path.
_URI = re.compile(
    r"(?P<scheme>(?!sqlite:|file:).*?://)"
    r"(?P<user>(?:[^/?#]*@)?(?=[\w.-]+(?::\d+)?/[^@?#]*\?\w+=)|.*@|)"
    r"(?P<rest>.*)",
    re.DOTALL,
)
_SHORTEST_SECRET = 4  # Shorter values would match ordinary words and numbers in a message.


def redact(text: str) -> str:
    """Returns `text` without the user names, passwords and tokens of any URL in it."""
    return _QUERY_SECRET.sub("", _USER_INFO.sub(lambda match: _if_harmless(match[0]), text))


def without_credentials(uri: str) -> str:
    """Returns one URI without its literal user name and password, and without any token in its query."""
    if parts := _URI.fullmatch(uri):
        uri = parts["scheme"] + _if_harmless(parts["user"]) + parts["rest"]
    return _QUERY_SECRET.sub("", uri)


def with_escaped_password(uri: str) -> str:
    """Returns the URI with its user name and password percent-encoded.

    A client would take a password with /, @, # or ? for a host or a path, and quote it in its errors.
    """
    parts = _URI.fullmatch(uri)
    if not (parts and parts["user"]):
        return uri
    return f"{parts['scheme']}{quote(parts['user'][:-1], safe='%:')}@{parts['rest']}"


def without_values(text: str, values: Mapping[str, str]) -> str:
    """Returns another program's message with ``<key>`` in place of each of the `values` that it quotes."""
    keys = {value: key for key, value in values.items() if len(value) >= _SHORTEST_SECRET}
    if not keys:
        return text
    longest_first = "|".join(map(re.escape, sorted(keys, key=len, reverse=True)))
    return re.sub(longest_first, lambda match: f"<{keys[match[0]]}>", text)


def assigned_secret(shell_text: str) -> str | None:
    """Returns the name of a variable to which the shell text assigns a literal credential, or None."""
    match = _ASSIGNMENT.search(shell_text) or _URL_ASSIGNMENT.search(shell_text)
    return match[1] if match else None


def with_credentials(uri: str) -> str:
    """Returns a saved tracking URI with its credentials, if MLFLOW_TRACKING_URI names the same server."""
    from_environment = os.environ.get(TRACKING_VARIABLE, "")
    return from_environment if without_credentials(from_environment) == uri else uri


def _if_harmless(user_info: str) -> str:
    """Returns the ``user:password@`` of a URI if it only names variables, and else nothing."""
    return user_info if _BY_VARIABLE.fullmatch(user_info) else ""
