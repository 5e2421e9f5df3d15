"""Turns users' bytes into text, and makes any text safe to encode.

There is one rule, and no guessing: bytes are UTF-16 if they begin with its byte order mark (BOM), and UTF-8 otherwise.
The BOM is dropped.
"""

from __future__ import annotations

import codecs
import io
import re
from typing import IO, Any

SURROGATE = re.compile("[\ud800-\udfff]")


def _codec(head: bytes) -> str:
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decode_text(data: bytes, errors: str = "surrogateescape") -> str:
    """Decodes a user's bytes. By default, bytes that are not UTF-8 become surrogates.

    Unless `errors` is ``replace``, broken UTF-16 can raise `UnicodeError`.
    """
    return data.decode(_codec(data), errors)


def open_text(stream: Any) -> IO[str]:
    """Wraps a binary stream that has ``peek`` as a text stream, in which every line ending reads as a newline.

    Bytes that are not UTF-8 become surrogates, so that the caller can name the line that has them. Broken UTF-16 raises
    `UnicodeError`.
    """
    codec = _codec(stream.peek(2))
    return io.TextIOWrapper(stream, codec, "strict" if codec == "utf-16" else "surrogateescape")


def replace_surrogates(text: str, replacement: str = "\ufffd") -> str:
    """Replaces lone surrogates, which a JSON escape can spell but UTF-8 cannot hold."""
    return SURROGATE.sub(replacement, text)
