"""Text from tokens that come one at a time."""

from __future__ import annotations

from k3train.data.tokenizer import Tokenizer

_MOST_HELD, _MOST_KEPT = 3, 16  # The bytes of a character that is not whole; tokens that surely hold them.


class StreamingDetokenizer:
    """A character whose bytes lie in several tokens is held back until it is whole."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = tokenizer.decode
        # The tokens before the new ones are decoded again with them, since they may decide a leading space.
        self._ids: list[int] = []
        self._context = self._given = 0

    def add(self, token: int) -> str:
        self._ids.append(token)
        text = self._decode(self._ids)
        new = text[self._given : max(len(text.rstrip("\ufffd")), len(text) - _MOST_HELD)]
        self._given += len(new)
        if self._given >= len(text):
            self._ids = self._ids[self._context :]
            self._context, self._given = len(self._ids), len(self._decode(self._ids))
        elif len(self._ids) > 2 * _MOST_KEPT:  # A model can go on for ever with bytes that make no character.
            self._ids, self._context, held = self._ids[-_MOST_KEPT:], 0, len(text) - self._given
            self._given = max(len(self._decode(self._ids)) - held, 0)
        return new

    def flush(self) -> str:
        """What was held back. The next token starts afresh."""
        rest = self._decode(self._ids)[self._given :]
        self._ids = []
        self._context = 0
        self._given = 0
        return rest
