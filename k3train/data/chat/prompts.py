"""Encodes a prompt for generation with the code that prepares training data, so that both get the same tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.manifest import ChatStyle
from k3train.data.prepare.encode import THINKING, DatasetKind, Encoded, Encoder
from k3train.data.prepare.parsing.conversations import read_conversation
from k3train.data.prepare.parsing.dialects import MESSAGE_FIELDS
from k3train.data.prepare.parsing.plain import read_segments
from k3train.data.prepare.parsing.tracking import TrackedObject
from k3train.data.prepare.records import BrokenRecord, ParseOptions, check_encoding, parse_json
from k3train.data.tokenizer import Tokenizer
from k3train.errors import InputError
from k3train.storage import locate
from k3train.text import open_text


@dataclass(frozen=True)
class Prompt:
    """A prompt as the options of ``k3 generate`` give it."""

    text: str | None = None
    images: Sequence[str] = ()  # Paths or data URLs, of images or videos.
    messages: str | None = None  # The path of a conversation, which `text` follows as a last user message.
    system: str | None = None
    thinking: bool | None = None
    effort: str | None = None  # The thinking effort. Giving one turns thinking on, unless `thinking` is False.
    max_patches: int = 65536  # Larger images are shrunk.

    @property
    def needs_chat(self) -> bool:
        """Whether it has an option that only a conversation can have."""
        return any(value is not None for value in (self.messages, self.system, self.thinking, self.effort))

    def encode(self, tokenizer: Tokenizer, style: ChatStyle | None) -> Encoded:
        """Encodes the prompt as a conversation in that `style`, or for None as plain text."""
        kind = DatasetKind.CHAT if style else DatasetKind.TEXT
        encoder = Encoder(tokenizer, self.max_patches, kind, style.wording if style else DEFAULT_WORDING)
        paths = [path if path.startswith("data:") or "://" in path else str(locate(path)) for path in self.images]
        try:
            check_encoding(f"{self.text}{self.system}")
            if style:
                return self._encode_chat(encoder, style, paths)
            record = TrackedObject({"text": self.text or "", "images": paths})
            return encoder.text(read_segments(record, ParseOptions("text", True, locate("."))))
        except BrokenRecord as error:
            raise InputError(f"{self.messages or 'the prompt'}: {error}") from None

    def _encode_chat(self, encoder: Encoder, style: ChatStyle, paths: list[str]) -> Encoded:
        """Encodes the system text, the file's messages and the user's turn. Options override the file's."""
        record = self._read_record()
        folder = locate(self.messages).parent if self.messages else locate(".")
        fields = ParseOptions("text", True, folder)
        listed = TrackedObject(record).get(*MESSAGE_FIELDS)
        conversation = read_conversation(listed, record, fields) if self.messages else None
        if self.text is not None or paths:
            turn = read_conversation([{"role": "user", "content": self.text or ""}], {"images": paths}, fields)
            if conversation:
                conversation.messages += turn.messages
            else:
                conversation = turn
        assert conversation
        if self.system:
            system = read_conversation([{"role": "system", "content": self.system}], {}, fields)
            conversation.messages[:0] = system.messages
        if self.effort:
            conversation.thinking = True
            conversation.effort = self.effort
        if self.thinking is not None:
            conversation.thinking = self.thinking
        if conversation.thinking is None:
            conversation.thinking = conversation.thinks or style.thinking
        return encoder.prompt(conversation)

    def _read_record(self) -> dict[str, Any]:
        """Reads the `messages` file, which holds a record, a list of messages or one message, as a record."""
        if self.messages is None:
            return {}
        with locate(self.messages).open() as stream:
            value = parse_json(open_text(stream).read())
        return value if isinstance(value, dict) and "role" not in value else {"messages": value}


def thinks(prompt: Encoded) -> bool:
    """Returns whether the reply to an encoded prompt begins with thinking."""
    return bool(prompt.chat[THINKING])
