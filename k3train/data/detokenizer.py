"""Decodes tokens to text as they are generated, one at a time."""

from __future__ import annotations

from k3train.data.tokenizer import Tokenizer

_MAX_HELD_CHARACTERS = 3  # An incomplete UTF-8 character has up to 3 bytes, each of which may decode as U+FFFD.
_KEPT_TOKENS = 16  # The tokens that are kept when `_ids` grows too long. They are sure to include those bytes.


class StreamingDetokenizer:
    """Decodes a stream of tokens. A character whose bytes lie in several tokens is held back until it is complete."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = tokenizer.decode
        # The tokens before the new ones are decoded again with them, since they may decide a leading space.
        self._ids: list[int] = []
        self._context_tokens = 0  # How many of `_ids` are there only for that reason.
        self._emitted = 0  # How many characters of the text of `_ids` have been returned.

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        self._ids.append(token)
        text = self._decode(self._ids)
        # A U+FFFD at the end may be a character whose other bytes are still to come.
        complete = max(len(text.rstrip("\ufffd")), len(text) - _MAX_HELD_CHARACTERS)
        new = text[self._emitted : complete]
        self._emitted += len(new)
        if self._emitted >= len(text):
            # Nothing is held back, so the tokens that were just decoded become the context for the next ones.
            self._ids = self._ids[self._context_tokens :]
            self._context_tokens = len(self._ids)
            self._emitted = len(self._decode(self._ids))
        elif len(self._ids) > 2 * _KEPT_TOKENS:  # A model can go on for ever with bytes that make no character.
            held = len(text) - self._emitted
            self._ids = self._ids[-_KEPT_TOKENS:]
            self._context_tokens = 0
            self._emitted = max(len(self._decode(self._ids)) - held, 0)
        return new

    def flush(self) -> str:
        """Returns the text that was held back. The next token starts a new stream."""
        rest = self._decode(self._ids)[self._emitted :]
        self._ids = []
        self._context_tokens = 0
        self._emitted = 0
        return rest
